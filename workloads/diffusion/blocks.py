"""The blocks that diffusion transformers share. A picture's stream and its text's are each [batch, tokens, hidden]."""

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.frontends.builder import Handle, apply
from workloads.diffusion.attention import Heads, Waves, all_tokens, heads_of, joint_attention
from workloads.diffusion.writer import MediaWriter, modulated
from workloads.llm import recipes
from workloads.llm.feed_forward import activated
from workloads.llm.weights import RESIDUAL_GAIN, Linear

QKV = ("to_q", "to_k", "to_v")
_TEXT_QKV = ("add_q_proj", "add_k_proj", "add_v_proj")


@dataclass
class Blocks:
    """What all of a model's blocks have in common."""

    writer: MediaWriter
    condition: Handle
    """The embedding of the time and whatever else steers the blocks, after its SiLU."""
    tokens: int
    """The picture's, on all ranks together."""
    head_size: int
    width: int
    """That of an MLP."""
    waves: Waves = ()
    text_waves: Waves = ()
    normalises: bool = True
    """Queries and keys have norms."""
    names: Sequence[str] = ("norm1.linear", "norm1_context.linear", "ff", "ff_context")

    def double(
        self, x: Handle, text: Handle, is_last: bool = False, attends_twice: bool = False
    ) -> tuple[Handle, Handle]:
        """Each stream has its own weights. A last block only reads the text."""
        writer, hidden = self.writer, x.shape[-1]
        own = writer.modulations(self.condition, self.names[0], 9 if attends_twice else 6)
        of_text = writer.modulations(self.condition, self.names[1], 2 if is_last else 6)
        rows, text_rows = modulated(x, own[:2]), modulated(text, of_text[::-1] if is_last else of_text[:2])
        again = modulated(x, own[6:8]) if attends_twice else None
        with writer.builder.scope("attn"):
            texts = self._heads(text_rows, _TEXT_QKV, "norm_added", self.text_waves)
            y, of_words = joint_attention(writer, self._heads(rows, QKV, "norm", self.waves), self.tokens, texts)
            x = x + own[2] * writer.joined(y, "to_out.0", hidden)
            text = text if is_last else text + of_text[2] * writer.joined(of_words, "to_add_out", hidden)
        if again is not None:
            with writer.builder.scope("attn2"):
                (y,) = joint_attention(writer, self._heads(again, QKV, "norm", ()), self.tokens)
                x = x + own[8] * writer.joined(y, "to_out.0", hidden)
        change = own[5] * writer.mlp(modulated(x, own[3:5]), self.names[2], self.width)
        if is_last:
            return x + change, text
        text_change = of_text[5] * writer.mlp(modulated(text, of_text[3:5]), self.names[3], self.width)
        return x + change, text + text_change

    def single(self, x: Handle, own_tokens: int, waves: Waves) -> Handle:
        """One stream, of the picture's tokens and then the text's. Attention and the MLP lie side by side."""
        writer, hidden = self.writer, x.shape[-1]
        shift, scale, gate = writer.modulations(self.condition, "norm.linear", 3)
        rows = modulated(x, (shift, scale))
        wide = activated(writer.columns(rows, "proj_mlp", self.width), "gelu_tanh")
        with writer.builder.scope("attn"):
            heads = self._heads(rows, QKV, "norm", waves)
            if writer.cut("cp").parts == 1:
                (y,) = joint_attention(writer, heads, x.shape[1])
            else:
                picture, text = Heads(*(h[:, :own_tokens] for h in heads)), Heads(*(h[:, own_tokens:] for h in heads))
                y = apply("Concat", *joint_attention(writer, picture, self.tokens, text), axis=1)
        whole = writer.linear("proj_out", hidden, hidden + self.width, True, RESIDUAL_GAIN)
        shares = [recipes.cut(part, 1, writer.tp) for part in recipes.split(whole.weight, 1, (hidden, self.width))]
        linear = Linear(recipes.concat(shares, 1), whole.depth(writer.tp).bias, whole.scheme)
        return x + gate * writer.collective(
            "AllReduce", writer.times(apply("Concat", y, wide, axis=2), "proj_out", linear)
        )

    def double_then_single(self, x: Handle, text: Handle, doubles: int, singles: int) -> Handle:
        for _ in self.writer.blocks("transformer_blocks", doubles):
            x, text = self.double(x, text)
        tokens, x = x.shape[1], apply("Concat", x, text, axis=1)
        words = text.shape[1]
        unturned = [
            apply("Pad", wave, self.writer.builder.const(value, wave.dtype), pads=(0, 0, 0, 0, 0, words, 0, 0))
            for wave, value in zip(self.waves, (1, 0))
        ]
        for _ in self.writer.blocks("single_transformer_blocks", singles, range(singles)):
            x = self.single(x, tokens, unturned)
        return x[:, :tokens]

    def result(self, x: Handle, features: int) -> Handle:
        scale, shift = self.writer.modulations(self.condition, "norm_out.linear", 2)
        return all_tokens(
            self.writer, self.writer.dense(modulated(x, (shift, scale)), "proj_out", features), self.tokens
        )

    def _heads(self, x: Handle, names: Sequence[str], norm: str, waves: Waves) -> Heads:
        return heads_of(
            self.writer, x, names, self.head_size, [f"{norm}_{part}" for part in "qk" if self.normalises], waves
        )
