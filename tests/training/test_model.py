import pytest
import torch

from octavo.training.builtin import BuiltIn
from octavo.training.model import NORM_EPS, SIZES, VOCABULARY, ByteLlama


def test_logits_equal_those_of_the_transformers_llama():
    transformers = pytest.importorskip("transformers")
    size = SIZES["tiny"]
    torch.manual_seed(0)
    ours = ByteLlama(size)
    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=size.width,
            intermediate_size=size.ffn,
            num_hidden_layers=size.layers,
            num_attention_heads=size.heads,
            rms_norm_eps=NORM_EPS,
        )
    )
    theirs.load_state_dict(
        {name if "lm_head" in name else f"model.{name}": value for name, value in ours.state_dict().items()}
    )
    tokens = torch.randint(VOCABULARY, (2, 37))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_built_a_weight_at_a_time_has_the_constructor_s_draws(dtype):
    torch.manual_seed(3)
    expected = ByteLlama(SIZES["tiny"]).to(dtype).state_dict()
    torch.manual_seed(3)
    torch.testing.assert_close(BuiltIn(SIZES["tiny"]).build(dtype).state_dict(), expected, rtol=0, atol=0)
