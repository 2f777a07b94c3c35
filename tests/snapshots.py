import torch


def snapshot(model):
    """Every parameter and buffer, bit for bit, and every module's mode, hooks and attributes."""
    return [
        (
            name,
            module.training,
            sorted(vars(module)),
            [len(hooks) for hooks in (module._forward_hooks, module._forward_pre_hooks)],
            [
                (key, id(tensor), tensor.requires_grad, tensor.detach().flatten().view(torch.uint8).numpy().tobytes())
                for key, tensor in (*module._parameters.items(), *module._buffers.items())
                if tensor is not None
            ],
        )
        for name, module in model.named_modules()
    ]
