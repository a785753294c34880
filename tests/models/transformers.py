"""GPT-2, ViT, Llama and Whisper in miniature. Each writes attention in a different one of the usual ways."""

import math

import torch
from torch import nn
from torch.nn import functional as F


def split_heads(x, heads):
    return x.view(x.shape[0], x.shape[1], heads, -1).transpose(1, 2)


def merge_heads(x):
    return x.transpose(1, 2).contiguous().flatten(2)


class GPT2Block(nn.Module):
    def __init__(self, width, heads, positions):
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.register_buffer("visible", torch.ones(positions, positions).tril().bool(), persistent=False)

    def forward(self, x):
        length = x.shape[1]
        q, k, v = (split_heads(part, self.heads) for part in self.c_attn(self.ln_1(x)).split(x.shape[2], dim=2))
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        scores = scores.masked_fill(~self.visible[:length, :length], float("-inf"))
        x = x + self.c_proj(merge_heads(scores.softmax(-1) @ v))
        return x + self.down(F.gelu(self.up(self.ln_2(x)), approximate="tanh"))


class GPT2(nn.Module):
    def __init__(self, width=64, heads=4, layers=2, vocabulary=100, positions=64):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        self.blocks = nn.Sequential(*(GPT2Block(width, heads, positions) for _ in range(layers)))
        self.ln_f = nn.LayerNorm(width)

    def forward(self, input_ids):
        x = self.wte(input_ids) + self.wpe(torch.arange(input_ids.shape[1], device=input_ids.device))
        return F.linear(self.ln_f(self.blocks(x)), self.wte.weight)


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x, memory, causal=False):
        q, k, v = (split_heads(y, self.heads) for y in (self.query(x), self.key(memory), self.value(memory)))
        return self.out(merge_heads(F.scaled_dot_product_attention(q, k, v, is_causal=causal)))


class Block(nn.Module):
    def __init__(self, width, heads, cross=False):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        if cross:
            self.cross_norm, self.cross_attention = nn.LayerNorm(width), Attention(width, heads)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, memory=None):
        y = self.norm(x)
        x = x + self.attention(y, y, causal=memory is not None)
        if memory is not None:
            x = x + self.cross_attention(self.cross_norm(x), memory)
        return x + self.mlp(x)


class ViT(nn.Module):
    def __init__(self, width=64, heads=4, layers=2, image_size=32, patch=8, classes=10):
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.class_token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, (image_size // patch) ** 2 + 1, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes)

    def forward(self, image):
        x = self.patches(image).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], dim=1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


class Whisper(nn.Module):
    def __init__(self, width=64, heads=4, mels=20, frames=48, vocabulary=100):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv1d(mels, width, 3, padding=1), nn.Conv1d(width, width, 3, 2, padding=1)
        self.register_buffer("audio_positions", torch.randn(frames // 2, width).sin())
        self.encoder = nn.Sequential(Block(width, heads), nn.LayerNorm(width))
        self.tokens, self.text_positions = nn.Embedding(vocabulary, width), nn.Parameter(torch.randn(32, width))
        self.decoder, self.norm = Block(width, heads, cross=True), nn.LayerNorm(width)

    def forward(self, features, input_ids):
        audio = F.gelu(self.conv2(F.gelu(self.conv1(features)))).permute(0, 2, 1)
        memory = self.encoder(audio + self.audio_positions)
        x = self.tokens(input_ids) + self.text_positions[: input_ids.shape[1]]
        return self.norm(self.decoder(x, memory)) @ self.tokens.weight.t()


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotate(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def repeat_heads(x, times):
    batch, heads, length, size = x.shape
    return x[:, :, None].expand(batch, heads, times, length, size).reshape(batch, heads * times, length, size)


class LlamaBlock(nn.Module):
    def __init__(self, width, heads, kv_heads, intermediate):
        super().__init__()
        self.heads, self.kv_heads = heads, kv_heads
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        self.q_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k_proj, self.v_proj = (nn.Linear(width, width // heads * kv_heads, bias=False) for _ in range(2))
        self.gate_proj, self.up_proj = (nn.Linear(width, intermediate, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(intermediate, width, bias=False)

    def forward(self, x, cos, sin):
        y = self.attention_norm(x)
        q = rotate(split_heads(self.q_proj(y), self.heads), cos, sin)
        k = rotate(split_heads(self.k_proj(y), self.kv_heads), cos, sin)
        k, v = (repeat_heads(z, self.heads // self.kv_heads) for z in (k, split_heads(self.v_proj(y), self.kv_heads)))
        x = x + self.o_proj(merge_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True)))
        y = self.mlp_norm(x)
        return x + self.down_proj(F.silu(self.gate_proj(y)) * self.up_proj(y))


class Llama(nn.Module):
    def __init__(self, width=64, heads=4, kv_heads=2, intermediate=160, layers=2, vocabulary=100):
        super().__init__()
        self.embed_tokens, self.lm_head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        self.layers = nn.ModuleList(LlamaBlock(width, heads, kv_heads, intermediate) for _ in range(layers))
        self.norm = RMSNorm(width)
        size = width // heads
        self.register_buffer("frequencies", 10000.0 ** -(torch.arange(0, size, 2) / size), persistent=False)

    def forward(self, input_ids):
        x = self.embed_tokens(input_ids)
        with torch.no_grad():
            angles = torch.arange(input_ids.shape[1], device=x.device)[:, None].float() * self.frequencies.float()
            angles = torch.cat((angles, angles), dim=-1)
            cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.lm_head(self.norm(x))
