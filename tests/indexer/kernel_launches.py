"""Calls that reach every branch of the indexer's kernels, for tests.kernels.compile_for_gpus."""

import torch

from posttrain.quant.indexer import pack_keys, select_keys, top_k
from posttrain.quant.indexer.keys import as_records, from_records
from tests.indexer.oracle import random_inputs


def launch_all():
    queries, keys, weights = random_inputs(1, 16, 1024, 64, 128, torch.bfloat16)
    select_keys(queries, from_records(as_records(pack_keys(keys))), weights, 512)
    top_k(torch.zeros(2, 1 << 16, dtype=torch.bfloat16), 1024)
