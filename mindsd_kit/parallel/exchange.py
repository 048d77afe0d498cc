"""Ulysses' two all-to-alls: from some tokens of all heads to all tokens of some heads, and back."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from mindsd_kit.errors import ConfigError
from mindsd_kit.models.sdpa_call import SdpaCall
from mindsd_kit.parallel.groups import Group
from mindsd_kit.parallel.splitting import Splitter


class Exchange(Splitter):
    """Tokens are the outermost axis of what is sent, so they arrive in the model's own order.

    Attributes:
        text_is_first: where the tokens outside the image or video are.
    """

    def __init__(self, group: Group, text_is_first: bool) -> None:
        super().__init__(group)
        self.text_is_first = text_is_first

    @torch.no_grad()
    def attend(self, layer: int, call: SdpaCall, run: Callable[[SdpaCall], torch.Tensor]) -> torch.Tensor:
        """`run` gets the call that one process would make, for this rank's heads."""
        if not call.query.shape == call.key.shape == call.value.shape or call.query.shape[1] % self.group.size:
            raise ConfigError(f"ulysses: layer {layer} has Q, K and V whose heads do not divide alike; write 1")
        visuals, texts = self.group.shares(self.visual_tokens), self.group.shares(self.text_tokens)
        kept = call.query.shape[2] - visuals[self.group.rank] - texts[self.group.rank]  # text that all ranks have
        whole = self._spread(call, visuals, texts, kept)
        q, k, v = whole.permute(1, 2, 3, 0, 4)
        mask = self._whole_mask(call.attn_mask, len(whole), kept)
        out = self._collect(run(call._replace(query=q, key=k, value=v, attn_mask=mask)), visuals, texts, kept)
        return out.transpose(1, 2)

    def _spread(self, call: SdpaCall, visuals: list[int], texts: list[int], kept: int) -> torch.Tensor:
        """`[S, 3, B, this rank's heads, D]`, in one collective."""
        (batch, heads, tokens, size), ranks, rank = call.query.shape, self.group.size, self.group.rank
        lengths = [visual + text for visual, text in zip(visuals, texts, strict=True)]
        going = call.query.new_empty(ranks, lengths[rank], 3, batch, heads // ranks, size)
        whole = going.new_empty(kept + sum(lengths), *going.shape[2:])
        own_text, coming = self._text_and_rest(whole, kept)
        for number, x in enumerate(call[:3]):
            text, rest = self._text_and_rest(x.unflatten(1, (ranks, -1)).permute(3, 1, 0, 2, 4), kept)
            going[:, :, number] = rest.transpose(0, 1)
            if kept:
                own_text[:, number] = text[:, rank]
        self.group.all_to_all(coming, going.flatten(0, 1), lengths, [tokens - kept] * ranks)
        if not self.text_tokens:
            return whole
        parts = whole.split([length for pair in zip(texts, visuals, strict=True) for length in pair])
        return torch.cat(parts[::2] + parts[1::2])

    def _collect(self, out: torch.Tensor, visuals: list[int], texts: list[int], kept: int) -> torch.Tensor:
        """`[B, this rank's tokens, heads, D]`."""
        ranks, going = self.group.size, out.permute(2, 0, 1, 3)
        if kept or self.text_tokens:
            text, visual = self._text_and_rest(going, kept or self.text_tokens)
            pairs = zip(text.split(texts) if self.text_tokens else [text] * ranks, visual.split(visuals), strict=True)
            going = torch.cat([part for pair in pairs for part in pair[:: 1 if self.text_is_first else -1]])
        lengths = [kept + visual + text for visual, text in zip(visuals, texts, strict=True)]
        coming = going.new_empty(ranks, lengths[self.group.rank], *going.shape[1:])
        self.group.all_to_all(coming.flatten(0, 1), going.contiguous(), [coming.shape[1]] * ranks, lengths)
        return coming.permute(2, 1, 0, 3, 4).flatten(2, 3)

    def _text_and_rest(self, x: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        return (x[:length], x[length:]) if self.text_is_first else (x[len(x) - length :], x[: len(x) - length])

    def _whole_mask(self, mask: torch.Tensor | None, tokens: int, kept: int) -> torch.Tensor | None:
        """Some processors pad the text's mask out to the tokens that they see, which are this rank's."""
        if mask is None:
            return None
        mask = mask[(None,) * (4 - mask.ndim)]
        if mask.shape[1] > 1:
            mask = mask.chunk(self.group.size, 1)[self.group.rank]
        if mask.shape[3] in (1, tokens):
            return mask
        if mask.dtype != torch.bool or self.text_tokens:
            raise ConfigError("ulysses: an attention mask covers only one rank's tokens; give the whole, or write 1")
        keys = mask if mask.shape[2] == 1 else mask.diagonal(dim1=2, dim2=3)[:, :, None]
        text = self._text_and_rest(keys.movedim(3, 0), kept)[0].movedim(0, 3)
        return F.pad(text, (0, tokens - kept) if self.text_is_first else (tokens - kept, 0), value=True)
