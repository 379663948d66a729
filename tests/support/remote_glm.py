"""A model that brings its own code, in the manner of ChatGLM-6B.

Q, K and V are interleaved per head, and the prompt, which ends at the BOS token, is attended both ways.
"""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class TinyGlmConfig(PreTrainedConfig):
    model_type = "tiny_glm"

    def __init__(self, vocab_size=16, **kwargs):
        self.vocab_size, self.hidden_size, self.num_attention_heads, self.num_hidden_layers = vocab_size, 32, 4, 2
        self.max_sequence_length, self.initializer_range = 512, 0.15
        super().__init__(**({"bos_token_id": 0, "eos_token_id": 1} | kwargs))


class SelfAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads = config.num_attention_heads
        self.query_key_value = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, x, mask):
        q, k, v = self.query_key_value(x).unflatten(-1, (self.heads, -1)).transpose(1, 2).chunk(3, dim=-1)
        return self.dense(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm = nn.LayerNorm(config.hidden_size)
        self.attention = SelfAttention(config)

    def forward(self, x, mask):
        return x + self.attention(self.norm(x), mask)


class Stack(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.positions = nn.Embedding(config.max_sequence_length, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))


class TinyGlmForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = TinyGlmConfig
    base_model_prefix = "transformer"

    def __init__(self, config):
        super().__init__(config)
        self.transformer = Stack(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.transformer.word_embeddings

    def get_output_embeddings(self):
        return self.lm_head

    def prepare_inputs_for_generation(self, input_ids, **_):
        return {"input_ids": input_ids}

    def forward(self, input_ids, **_):
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        prompts = torch.tensor([row.index(self.config.bos_token_id) for row in input_ids.tolist()])
        mask = (places[:, None] >= places) | (places < prompts.to(places.device)[:, None, None, None])
        x = self.transformer.word_embeddings(input_ids) + self.transformer.positions(places)
        for layer in self.transformer.layers:
            x = layer(x, mask)
        return CausalLMOutput(logits=self.lm_head(x))
