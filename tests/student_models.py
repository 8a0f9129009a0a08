"""Models as a student would write them. They import nothing from hw5lib."""

import torch
from torch import nn


class TinyTranslator(nn.Module):
    """Reads padding, and has a bias in its output layer."""

    def __init__(self, vocab_size, hidden_size=64):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        self.encoder = nn.GRU(hidden_size, hidden_size, batch_first=True)
        self.decoder = nn.GRU(hidden_size, hidden_size, batch_first=True)
        self.output = nn.Linear(hidden_size, vocab_size)

    def forward(self, source_ids, decoder_input_ids):
        _, context = self.encoder(self.embedding(source_ids))
        hidden_states, _ = self.decoder(self.embedding(decoder_input_ids), context)
        return self.output(hidden_states)


class TorchTransformer(nn.Module):
    """`nn.Transformer` with learned positions and a tied output layer. Its `encode` and `decode` are not hw5lib's."""

    def __init__(self, vocab_size, d_model=32, layer_count=1, dropout=0.1):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(vocab_size, d_model), nn.Embedding(512, d_model)
        self.transformer = nn.Transformer(d_model, 4, layer_count, layer_count, 4 * d_model, dropout, batch_first=True)
        self.transformer.encoder.use_nested_tensor = False
        self.output = nn.Linear(d_model, vocab_size)
        self.output.weight = self.embedding.weight
        for table in self.embedding, self.positions:
            nn.init.normal_(table.weight, std=d_model**-0.5)
        self.register_buffer("causal_mask", nn.Transformer.generate_square_subsequent_mask(512), persistent=False)

    def embed(self, ids):
        return (self.embedding(ids) + self.positions.weight[: ids.shape[1]]) * self.embedding.embedding_dim**0.5

    def encode(self, source_ids):
        return self.transformer.encoder(self.embed(source_ids), src_key_padding_mask=source_ids == 0)

    def decode(self, memory, padding_mask, ids):
        causal_mask = self.causal_mask[: ids.shape[1], : ids.shape[1]]
        return self.transformer.decoder(self.embed(ids), memory, causal_mask, memory_key_padding_mask=padding_mask)

    def forward(self, first, second):
        return self.output(self.decode(self.encode(first), first == 0, second))


class BufferedTranslator(TinyTranslator):
    """Has running statistics, an integer counter, an infinite buffer, and keeps an activation on itself."""

    def __init__(self, vocab_size):
        super().__init__(vocab_size, 16)
        self.norm = nn.BatchNorm1d(16)
        self.register_buffer("infinity", torch.tensor(-torch.inf))

    def forward(self, source_ids, decoder_input_ids):
        self.context = self.norm(self.encoder(self.embedding(source_ids))[0].mT)[:, :, -1]
        return self.output(self.decoder(self.embedding(decoder_input_ids), self.context[None].contiguous())[0])
