"""GPT-2 with LoRA adapters in its last block. It imports nothing of hushfed's."""

from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from transformers import GPT2LMHeadModel

PRETRAINED = "distilbert/distilgpt2"
ADAPTED_BLOCKS = 1
RANK = 4


def with_adapters(model: GPT2LMHeadModel) -> GPT2LMHeadModel:
    """Freezes all else. The adapters start at zero, so the model's answers stay as they were."""
    blocks = range(model.config.n_layer)[-ADAPTED_BLOCKS:]
    config = LoraConfig(
        r=RANK,
        lora_alpha=RANK,
        target_modules=["c_proj"],
        layers_to_transform=list(blocks),
        fan_in_fan_out=True,
    )
    return inject_adapter_in_model(config, model)


def pretrained(name: str = PRETRAINED) -> GPT2LMHeadModel:
    """Without dropout, which would make the frozen blocks' output differ in each step."""
    return GPT2LMHeadModel.from_pretrained(
        name, attn_implementation="sdpa", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )


class BlockByBlock(nn.Module):
    """The same model under the same names, with a forward pass that can be cut between blocks.

    Attention is causal and padding comes last, so no mask is needed.
    """

    def __init__(self, model: GPT2LMHeadModel) -> None:
        super().__init__()
        self.transformer, self.lm_head = model.transformer, model.lm_head

    def forward(self, tokens: Tensor) -> Tensor:
        body = self.transformer
        hidden = body.wte(tokens) + body.wpe.weight[: tokens.shape[1]]
        for block in body.h:
            hidden = block(hidden)
        return self.lm_head(body.ln_f(hidden))


def build(name: str = PRETRAINED) -> nn.Module:
    return BlockByBlock(with_adapters(pretrained(name)))
