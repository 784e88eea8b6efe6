"""Llamas whose forward tests the class of each layer. Unwrapped, both are right."""

from vllm.model_executor.models.llama import LlamaDecoderLayer, LlamaModel


class SkippingLlama(LlamaModel):
    def forward(self, input_ids, positions, intermediate_tensors, inputs_embeds=None):
        hidden, residual = self.embed_tokens(input_ids), None
        for layer in self.layers:
            if isinstance(layer, LlamaDecoderLayer):
                hidden, residual = layer(positions, hidden, residual)
        return self.norm(hidden if residual is None else hidden + residual)


class RaisingLlama(LlamaModel):
    def forward(self, input_ids, positions, intermediate_tensors, inputs_embeds=None):
        hidden, residual = self.embed_tokens(input_ids), None
        for layer in self.layers:
            if type(layer) is not LlamaDecoderLayer:
                raise ValueError(f"planted: no rule for a layer of class {type(layer).__name__}")
            hidden, residual = layer(positions, hidden, residual)
        return self.norm(hidden + residual)
