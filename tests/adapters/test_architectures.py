"""A sample of `make architectures`: dense, experts, latent attention, recurrent, hybrid."""

import pytest

from support import architectures


@pytest.mark.parametrize("kind", ["llama", "mixtral", "deepseek_v3", "gpt_oss", "mamba", "jamba"])
def test_a_toy_gives_eagers_loss_gradients_and_text(kind):
    architectures.check(kind)
