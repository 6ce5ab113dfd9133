import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from sensord.domain.taxonomy import SONYC
from trainer.nets.hierarchy import HierarchyFusion
from trainer.nets.network import Network
from trainer.recipe import load_recipe

FUSIONS = ["bound", "max", "mean", "geometric"]


def build_network(name, *assignments):
    return Network(load_recipe(name, assignments).architecture, 64, SONYC, SONYC.keys).eval()


def count_gmacs(name):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        build_network(name)(torch.zeros(1, 64, 64), torch.zeros(1, 16))
    return counter.get_total_flops() * 10 / 2e9  # The input is a tenth of a window.


def test_tower_matches_liu_table_1():
    (tower,) = build_network("liu-10").towers
    block = [nn.Conv2d, nn.BatchNorm2d, nn.ReLU] * 2
    assert [type(layer) for layer in tower.trunk] == [*block, nn.AvgPool2d] * 3 + block
    convs = [layer for layer in tower.trunk if isinstance(layer, nn.Conv2d)]
    assert [conv.out_channels for conv in convs] == [64, 64, 128, 128, 256, 256, 512, 512]
    assert {(conv.kernel_size, conv.stride, conv.padding) for conv in convs} == {((3, 3), (1, 1), (1, 1))}
    assert (tower.hidden.weight.shape, tower.output.weight.shape) == ((528, 528), (37, 528))


def test_two_towers_split_coarse_and_fine_outputs():
    assert [tower.output.out_features for tower in build_network("liu-1", "width=0.1").towers] == [8, 29]


def test_network_omits_second_tower_without_fine_labels():
    assert (
        len(Network(load_recipe("liu-1", ["width=0.1"]).architecture, 64, SONYC, SONYC.keys[:8]).towers) == 1
    )


def test_networks_have_expected_mac_count():
    assert count_gmacs("liu-10") == pytest.approx(8.3, abs=0.05)
    assert count_gmacs("edge") < 0.4


def test_odds_pooling_averages_odds_over_time():
    network = build_network(
        "edge",
        "network.time_pool=odds",
        "network.stem_kernel=1",
        "network.channels=[8]",
        "network.pools=[1]",
    )
    (tower,) = network.tower_list
    one, other = 5 * torch.randn(2, 1, 2, 32, 64)

    def compute_odds(*images):
        return tower(torch.cat(images, 2), torch.zeros(1, 16))[0].exp()

    assert torch.allclose(
        compute_odds(one, one, other), (2 * compute_odds(one) + compute_odds(other)) / 3, rtol=1e-4
    )


def test_edge_is_invariant_to_gain():
    network, features, context = build_network("edge"), torch.randn(2, 64, 64) * 10, torch.zeros(2, 16)
    assert torch.allclose(network(features, context), network(features - 50, context), atol=1e-4)


def apply_fusion(fusion, trained, values):
    probabilities = torch.tensor([[values.get(key, 0.0) for key in SONYC.keys]])
    return dict(
        zip(SONYC.keys, HierarchyFusion(SONYC, trained, fusion)(probabilities)[0].tolist(), strict=True)
    )


@given(st.sampled_from(FUSIONS), st.lists(st.floats(0, 1), min_size=37, max_size=37))
def test_fusion_clips_fine_tags_to_parents(fusion, values):
    result = list(apply_fusion(fusion, SONYC.keys, dict(zip(SONYC.keys, values, strict=True))).values())
    assert all(
        0 <= fine <= result[parent] <= 1
        for fine, parent in zip(result[8:], SONYC.parent_indices, strict=True)
    )


@pytest.mark.parametrize(("fusion", "expected"), list(zip(FUSIONS, [0.2, 0.8, 0.5, 0.4], strict=True)))
def test_fusion_combines_child_with_parent(fusion, expected):
    result = apply_fusion(fusion, SONYC.keys, {"coarse.alert-signal": 0.2, "fine.siren": 0.8})
    assert result["coarse.alert-signal"] == result["fine.siren"] == pytest.approx(expected)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_fusion_ignores_untrained_children(fusion):
    trained = ["coarse.alert-signal", "coarse.dog", "fine.car-horn"]
    result = apply_fusion(fusion, trained, {"coarse.alert-signal": 0.6, "fine.siren": 0.9, "coarse.dog": 0.7})
    assert (result["coarse.alert-signal"], result["coarse.dog"]) == pytest.approx((0.6, 0.7))


def test_fusion_does_not_clip_to_untrained_parent():
    assert apply_fusion("bound", ["fine.siren"], {"fine.siren": 0.9})["fine.siren"] == pytest.approx(0.9)
