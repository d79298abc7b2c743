"""Tuning of the C library's memory allocator. It lasts for the whole process."""

# glibc adapts its thresholds only to freed blocks of at most 32 MiB; see mallopt(3).
_LARGEST_ADAPTING_BLOCK = 2**25 - 2**16


def keep_freed_memory() -> None:
    """Make glibc keep freed arrays for reuse, so that each iteration need not fault in new pages.

    When a large block is freed, glibc raises its mmap threshold to that block's size, and keeps up
    to twice as much free memory before it returns any to the system. Thresholds that the user has
    set in the environment stay as they are, and other allocators are not affected.

    Only a program's ``main`` should call this: a library must leave its host's allocator alone.
    """
    block = bytes(_LARGEST_ADAPTING_BLOCK)  # The pages are never touched, so this is free.
    del block
