"""GPUs for a CPU build of torch to select among. Nothing can run on them."""

import types

import torch


def fake_cuda(patch, count, current=0, initialized=False, contexts=()):
    state = types.SimpleNamespace(current=current)
    patch(torch.cuda, "is_available", lambda: True)
    patch(torch.cuda, "is_initialized", lambda: initialized)
    patch(torch.cuda, "device_count", lambda: count)
    patch(torch.cuda, "current_device", lambda: state.current)
    patch(torch.cuda, "set_device", lambda index: setattr(state, "current", index))
    patch(torch.cuda, "get_device_properties", lambda d: types.SimpleNamespace(uuid=d.index))
    patch(torch._C, "_cuda_hasPrimaryContext", lambda index: index in contexts)
