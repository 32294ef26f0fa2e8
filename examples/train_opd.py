"""On-policy distillation in a loop of your own, from the five modules that `posttrain distill` is made of.

    python examples/train_opd.py HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct --out runs/own

It runs on one device and keeps no checkpoints.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from posttrain.chat import chat_format
from posttrain.data import Loader, Plan, Sample, Store
from posttrain.models.backbone import Backbone
from posttrain.models.head import probe_head
from posttrain.quant import enable_qat, export_mxfp4, packed_copy, refresh_packed
from posttrain.rollout import LocalEngine, Request, RolloutClient
from posttrain.teachers import TeacherPool


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student")
    parser.add_argument("teachers", nargs="+", help="each has an equal weight")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the model")
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("prompts.jsonl"))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--qat", action="store_true", help="train a MoE student's experts for MXFP4")
    return parser.parse_args()


def main():
    options = parse_arguments()
    options.out.mkdir(parents=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(options.student)
    encode = chat_format(tokenizer).prompt
    lines = options.prompts.read_text(encoding="utf-8-sig").splitlines()
    prompts = itertools.cycle([encode(json.loads(line)["prompt"]) for line in lines if line.strip()])

    # Eval mode keeps dropout off, so that the model that trains is the model that sampled.
    student = AutoModelForCausalLM.from_pretrained(options.student, dtype=torch.float32, use_safetensors=True)
    student.to(device).eval()
    optimizer = torch.optim.AdamW(student.parameters(), options.lr, weight_decay=0.0)

    # Quantization: the masters stay in fp32, and a packed copy samples.
    sampler = student
    if options.qat:
        enable_qat(student)
        sampler = packed_copy(student)

    # The student, split at its output layer. probe_head checks the split against the model's own logits.
    backbone, head = Backbone(student), probe_head(student)

    # Teachers: those that do not fit in memory are streamed, layer by layer.
    pool = TeacherPool({name: name for name in options.teachers}, device=device, tokenizer=tokenizer)
    engine = LocalEngine(sampler, pool.vocab_size)

    with tempfile.TemporaryDirectory() as scratch, pool, RolloutClient(engine, Path(scratch, "wal")) as client:
        store = Store(Path(scratch, "samples"))
        for step in range(1, options.steps + 1):
            # Rollouts: every token is logged before it is returned.
            requests = [
                Request(f"{step}-{index}", prompt, options.max_new_tokens, stop_ids=[tokenizer.eos_token_id])
                for index, prompt in enumerate(itertools.islice(prompts, options.batch_size))
            ]
            rollouts = client.generate(requests)

            # Data: the plan is made from metadata alone.
            store.write(
                Sample.from_completion(each.request_id, each.request.prompt_ids, each.token_ids) for each in rollouts
            )
            metadata = store.metadata()
            plan = Plan(metadata, capacity=4096, seed=step, allow_overlong=True)
            pool.score(store.read(metadata))

            # The loss: pool.kl is fused_kl, with each teacher's cached hidden states and its head.
            total = 0.0
            for batch in Loader(store, plan):
                micro_batches = [micro_batch.samples for micro_batch in batch]
                pool.expect(micro_batches)
                for samples in micro_batches:
                    hidden = backbone(samples)
                    token_weight = torch.full((len(hidden),), 1 / batch.trained_tokens, device=device)
                    loss = pool.kl(hidden, head, samples, token_weight).loss
                    loss.backward()
                    total += loss.item()

            torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0, error_if_nonfinite=True)
            optimizer.step()
            optimizer.zero_grad()
            if options.qat:
                refresh_packed(sampler, student)
            engine.weights_changed(step)

            # A loop with checkpoints would keep the log until a checkpoint covers this step.
            client.release(request.id for request in requests)
            store.drop(metadata)
            print(f"step {step}: loss {total:.4f}")

    if options.qat:
        export_mxfp4(student, options.out)
    else:
        student.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)


if __name__ == "__main__":
    main()
