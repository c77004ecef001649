"""CPU forms of CUDA's flash and memory-efficient attention kernels.

Like those, they keep no attention matrix: backward computes it again, with the same dropout.
Tensors are (batch, heads, positions, features), and the results have CUDA's layouts.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Attention:
    """One attention call, computed in float32 and one sample at a time to save host memory."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None
    seed: Tensor

    def forward(self, output: Tensor) -> Tensor:
        """Fills `output`, and returns each row's logsumexp."""
        logsumexp = output.new_empty(output.shape[:3], dtype=torch.float32)
        for sample, (_, _, value, scores, kept) in enumerate(self._samples()):
            output[sample] = (torch._safe_softmax(scores, -1) * kept) @ value
            logsumexp[sample] = scores.logsumexp(-1)
        return logsumexp

    def backward(self, gradient: Tensor, *results: Tensor) -> None:
        """Fills the gradients of the query, the key, the value and, if given, the bias."""
        for sample, (query, key, value, scores, kept) in enumerate(self._samples()):
            weights, of_output = torch._safe_softmax(scores, -1), gradient[sample].float()
            of_weights = of_output @ value.mT * kept
            of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
            of_query = of_scores @ key * self._factor()
            of_key = of_scores.mT @ query * self._factor()
            of_value = (weights * kept).mT @ of_output
            for result, found in zip(
                results, (of_query, of_key, of_value, of_scores), strict=False
            ):
                result[sample] = found.unflatten(0, (result.size(1), -1)).sum(1)  # by group

    def _samples(self) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor | float]]:
        """Each sample's query, key, value and scores, and dropout's factors for its weights."""
        generator = torch.Generator().manual_seed(int(self.seed))
        group = self.query.size(1) // self.key.size(1)  # the query heads that share a key
        for sample, query in enumerate(self.query.float()):
            key = self.key[sample].float().repeat_interleave(group, 0)
            value = self.value[sample].float().repeat_interleave(group, 0)
            scores = query @ key.mT * self._factor()
            if self.bias is not None:
                scores += self.bias[sample]
            if self.is_causal:
                future = scores.new_ones(scores.shape[1:], dtype=torch.bool).triu(1)
                scores.masked_fill_(future, -torch.inf)
            kept: Tensor | float = 1.0
            if self.dropout_p:
                share = 1 - self.dropout_p
                kept = torch.empty_like(scores).bernoulli_(share, generator=generator) / share
            yield query, key, value, scores, kept

    def _factor(self) -> float:
        return self.query.size(-1) ** -0.5 if self.scale is None else self.scale


def _new_seed(dropout_p: float) -> Tensor:
    return torch.randint(2**32, ()) if dropout_p else torch.tensor(0)


def _heads_inside(like: Tensor, features: int) -> Tensor:
    """An empty (batch, heads, positions, features) tensor, stored with positions before heads."""
    batch, heads, positions, _ = like.shape
    return like.new_empty(batch, positions, heads, features).transpose(1, 2)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> tuple:
    output, seed = torch.empty_like(query), _new_seed(dropout_p)
    attention = Attention(query, key, value, None, dropout_p, is_causal, scale, seed)
    logsumexp = attention.forward(output)
    lengths = query.size(2), key.size(2)
    return output, logsumexp, None, None, *lengths, seed, torch.tensor(0), query.new_empty(0)


def _flash_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: Any, scale: Any = None
) -> tuple:
    *_, dropout_p, is_causal, seed, _ = others
    results = tuple(map(torch.empty_like, (query, key, value)))
    attention = Attention(query, key, value, None, dropout_p, is_causal, scale, seed)
    attention.backward(gradient, *results)
    return results


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple:
    output, seed = _heads_inside(query, value.size(-1)), _new_seed(dropout_p)
    attention = Attention(query, key, value, bias, dropout_p, is_causal, scale, seed)
    logsumexp = attention.forward(output)
    padded = torch.constant_pad_nd(logsumexp, (0, -query.size(2) % 32))
    return output, padded, seed, torch.tensor(0)


def _efficient_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    logsumexp: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: list[bool],
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple:
    results = [_heads_inside(tensor, tensor.size(-1)) for tensor in (query, key, value)]
    if bias is not None and wanted[3]:
        results.append(bias.new_empty(bias.shape))
    attention = Attention(query, key, value, bias, dropout_p, is_causal, scale, seed)
    attention.backward(gradient, *results)
    return (*results, None)[:4]


KERNELS: dict[str, Callable] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
