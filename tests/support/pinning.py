"""Runs torch's real pin thread on a host with no GPU. Only the pinning call is replaced."""

import threading

import torch


def pretend_accelerator(set_attribute=setattr):
    """Returns a list that gets the thread of each pinning call."""
    threads = []

    def pin_memory(tensor, *args, **kwargs):
        threads.append(threading.current_thread())
        return tensor.clone()

    set_attribute(torch.Tensor, "pin_memory", pin_memory)
    # Which of these torch asks depends on its version.
    if hasattr(torch, "accelerator"):
        set_attribute(torch.accelerator, "is_available", lambda: True)
        set_attribute(torch.accelerator, "current_accelerator", lambda *a, **k: None)
        set_attribute(torch.accelerator, "current_device_index", lambda: 0)
        set_attribute(torch.accelerator, "set_device_index", lambda index: None)
    set_attribute(torch.cuda, "is_available", lambda: True)
    set_attribute(torch.cuda, "current_device", lambda: 0)
    set_attribute(torch.cuda, "set_device", lambda index: None)
    return threads
