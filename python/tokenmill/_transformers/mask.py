"""The attention mask of rows with branches."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

# With fewer queries, PyTorch's products are slow. With more, more of the scores are masked.
STRIP = 96


def tree_mask(ends: Any, dtype: Any) -> Any:
    """For rows of nodes in depth-first order, where `ends` is one past each node's last descendant."""
    nodes = torch.arange(ends.shape[1], device=ends.device)
    sees = (nodes[None, None, :] <= nodes[None, :, None]) & (nodes[None, :, None] < ends[:, None, :])
    mask = torch.zeros_like(sees, dtype=dtype).masked_fill(~sees, torch.finfo(dtype).min)[:, None]
    # On an accelerator, finding the strips' keys would wait for the device.
    return StripedMask.of(mask) if mask.is_cpu else mask


class StripedMask(torch.Tensor):  # type: ignore[misc]
    """An additive mask, with which PyTorch's attention skips most of what is masked.

    The CPU's kernel computes every score of the square. So it is called for a strip of queries at a time, on the keys
    that those see. To any other function this is a plain tensor.
    """

    # Each strip's queries, keys and part of the mask.
    strips: list[tuple[slice, Any, Any]]
    has_been_cut = False

    @classmethod
    def of(cls, mask: Any) -> "StripedMask":
        striped: StripedMask = mask.as_subclass(cls)
        striped.strips = []
        for first in range(0, mask.shape[-2], STRIP):
            queries = slice(first, first + STRIP)
            keys = (mask[:, 0, queries] == 0).flatten(0, 1).any(0).nonzero()[:, 0]
            striped.strips.append((queries, keys, mask[:, :, queries, keys]))
        return striped

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = dict(keywords or {})
        with torch._C.DisableTorchFunctionSubclass():
            if function is scaled_dot_product_attention and len(arguments) == 3:
                query, key, value = arguments
                mask = keywords["attn_mask"]
                if query.shape[-2] == key.shape[-2] == mask.shape[-1] and not keywords.get("is_causal"):
                    del keywords["attn_mask"]
                    return mask.attend(query, key, value, **keywords)
            return function(*arguments, **keywords)

    def attend(self, query: Any, key: Any, value: Any, **options: Any) -> Any:
        self.has_been_cut = True
        outputs = []
        for queries, keys, mask in self.strips:
            seen = (key.index_select(-2, keys), value.index_select(-2, keys))
            outputs.append(scaled_dot_product_attention(query[:, :, queries], *seen, attn_mask=mask, **options))
        # Positions come before heads in memory, as the output projection wants them.
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)
