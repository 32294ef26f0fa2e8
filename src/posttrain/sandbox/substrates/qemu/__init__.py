"""What the microvm and vm substrates share: QEMU, its monitor, a guest kernel, disk chains and snapshots."""
