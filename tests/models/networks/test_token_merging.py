"""Token merging."""

import pytest
import torch

from serupa.models.networks.token_merging import Tokens


@pytest.mark.parametrize("seed", range(5))
def test_merging_duplicate_tokens_preserves_attention_output(seed):
    torch.manual_seed(seed)
    unique_values, queries = torch.randn(1, 6, 32), torch.randn(1, 3, 32)
    original = Tokens(unique_values[:, [0, 1, 2, 3, 4, 5, 2, 2, 5, 1]])
    merged = original.merge(torch.rand(1, 10) + 0.1, keep_count=5, protected_count=1)

    def apply_attention(tokens):
        return tokens.compute_attention(queries @ tokens.values.transpose(1, 2)) @ tokens.values

    assert torch.equal(merged.values[0, 0], unique_values[0, 0])
    assert sorted(merged.sizes.flatten().tolist()) == [1, 1, 1, 2, 2, 3]
    assert torch.allclose(apply_attention(merged), apply_attention(original), atol=1e-5)
    assert torch.allclose(merged.compute_mean(start=1), original.values[:, 1:].mean(1), atol=1e-6)


def test_no_cluster_is_empty_when_all_tokens_are_equal():
    merged = Tokens(torch.ones(1, 8, 4)).merge(torch.ones(1, 8), keep_count=3)
    assert sorted(merged.sizes.flatten().tolist()) == [1, 1, 6]
    assert torch.allclose(merged.values, torch.ones(1, 3, 4))


def test_merged_token_has_mean_norm_of_its_inputs():
    tokens = Tokens(torch.tensor([[[5.0, 0], [0, 5]]]))
    merged = tokens.merge(torch.tensor([[2.0, 1]]), keep_count=1)
    assert torch.allclose(merged.values, torch.full((1, 1, 2), 5 / 2**0.5))
