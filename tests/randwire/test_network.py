import copy
import weakref
from statistics import fmean

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign, box_iou

from benchmarks import plain
from lightning_autonet import ErdosRenyi, InputError, WattsStrogatz, build_randwire
from lightning_autonet.core.cost import count_macs, count_parameters
from lightning_autonet.randwire.damage import measure_damage
from lightning_autonet.randwire.graphs import Graph
from lightning_autonet.randwire.network import Stage
from tests.randwire.test_graphs import WIRINGS


def size(side=224, **options):
    with torch.device("meta"):
        network = build_randwire(**options)
        return count_parameters(network), count_macs(network, torch.zeros(1, 3, side, side))


@pytest.mark.parametrize(
    ("regime", "channels", "expected"),
    [
        ("small", 78, (5_929_468, 603_665_420)),
        ("regular", 109, (34_571_707, 4_305_023_892)),
        ("regular", 154, (66_758_728, 8_472_872_360)),
    ],
)
def test_the_plain_ring_has_exactly_the_computed_size(regime, channels, expected):
    assert size(wiring=WattsStrogatz(4, 0), regime=regime, channels=channels) == expected


def test_mean_sizes_are_the_papers():
    parameters, macs = zip(*(size(seed=seed) for seed in range(12)), strict=True)
    assert (fmean(parameters), fmean(macs)) == pytest.approx((5.6e6, 583e6), rel=0.02)


def test_a_target_in_multiply_adds_chooses_the_width():
    options = {"regime": "compact", "nodes": 5, "operation": "conv"}
    target = size(32, channels=21, **options)[1]
    assert build_randwire(target_macs=1.01 * target, **options).channels == 21
    with pytest.raises(InputError, match="target_macs must lie between"):
        build_randwire(target_macs=10, **options)


def unsettled(wiring, seed=0, **options):
    """A small network in which no weight or statistic is at its default."""
    network = build_randwire(wiring, seed, channels=4, nodes=8, num_classes=3, **options).double()
    for parameter in network.parameters():
        parameter.detach().add_(0.2 * torch.randn_like(parameter))
    for _ in range(20):
        network(torch.randn(4, 3, 64, 64).double())
    return network


@pytest.mark.parametrize("wiring", WIRINGS, ids=repr)
@settings(max_examples=8)
@given(seed=st.integers(0, 999), operation=st.sampled_from(["separable", "conv", "max_pool", "avg_pool"]))
def test_outputs_and_gradients_equal_the_plain_equations(wiring, seed, operation):
    network, images = unsettled(wiring, seed, operation=operation), torch.randn(3, 3, 64, 50).double()
    for training in (True, False):
        network.train(training)
        expected, actual = plain.randwire(network, images, operation), copy.deepcopy(network)
        logits = actual(images)
        torch.testing.assert_close(logits, expected)
        torch.testing.assert_close(
            torch.autograd.grad(logits.square().sum(), list(actual.parameters())),
            torch.autograd.grad(expected.square().sum(), list(network.parameters())),
        )


def test_isolated_nodes_are_both_source_and_sink():
    network, images = unsettled(ErdosRenyi(0)).eval(), torch.randn(1, 3, 32, 32).double()
    assert network.stages[0].sinks == list(range(8))
    torch.testing.assert_close(network(images), plain.randwire(network, images))


def test_damage_equals_removing_each_part_by_hand():
    network, images = unsettled(WattsStrogatz(2, 0.75)).eval(), torch.randn(40, 3, 32, 32).double()
    network.classifier.bias.detach().sub_(network(images).mean(0).detach())  # so that all classes occur
    labels = network(images).argmax(1)
    intact, removals = measure_damage(network, zip(images.split(25), labels.split(25), strict=True))
    assert (intact, len(removals)) == (1, 3 * (8 + 8))
    assert len({removal.accuracy_lost for removal in removals}) > 3
    for r in removals:
        edges = network.stages[r.stage].graph.edges
        removal = {"without_node": r.source} if r.kind == "node" else {"without_edge": (r.source, r.target)}
        wrong = plain.randwire(network, images, damaged=r.stage, **removal).argmax(1) != labels
        assert r.accuracy_lost == pytest.approx(float(wrong.float().mean()))
        assert r.degree == sum(u == r.source if r.kind == "node" else v == r.target for u, v in edges)


def test_edge_drop_removes_one_edge_into_a_node_that_has_others():
    stage, x = Stage(Graph(3, ((0, 1), (0, 2), (1, 2))), 2, 2, 1, "separable", edge_drop=0.3), torch.randn(4, 2, 4, 4)
    outputs = [stage(x) for _ in range(300)]
    stage.edge_drop = 0
    counts = [sum(torch.equal(output, stage(x, cut)) for output in outputs) for cut in ([], [(0, 2)], [(1, 2)])]
    assert sum(counts) == 300
    assert counts == pytest.approx([210, 45, 45], abs=25)
    stage.eval().edge_drop = 1
    assert all(torch.equal(stage(x), stage(x)) for _ in range(10))


def test_inference_frees_activations_and_runs_no_normalisation():
    network, outputs, alive = build_randwire(WattsStrogatz(2, 0), channels=4).eval(), [], []

    def note(_, __, output):
        outputs.append(weakref.ref(output))
        alive.append(sum(reference() is not None for reference in outputs))

    for node in network.stages[0].nodes:
        node.transform.register_forward_hook(note)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.forward = lambda _: pytest.fail("BatchNorm was not folded")  # a hook would prevent the folding
    with torch.no_grad():
        network(torch.rand(1, 3, 32, 32))
    assert (len(alive), max(alive)) == (32, 3)


@pytest.mark.parametrize(
    ("regime", "built_for", "side", "sides"),
    [
        ("compact", 8, 8, [8, 8, 4]),
        ("compact", 32, 32, [16, 8, 4]),
        ("auto", 64, 64, [16, 8, 4]),
        ("auto", 224, 224, [28, 14, 7]),
        ("small", 224, 320, [40, 20, 10]),
        ("regular", 224, 320, [80, 40, 20, 10]),
    ],
)
def test_stage_features_have_the_stated_channels_and_strides(regime, built_for, side, sides):
    network = build_randwire(regime=regime, channels=4, nodes=10, image_size=built_for, num_classes=0).eval()
    images, body = torch.rand(1, 3, side, side), network.body
    assert [tuple(x.shape[1:3]) for x in body(images).values()] == list(zip(body.channels, sides, strict=True))
    assert [side // stride for stride in body.strides] == sides
    assert network(images).shape == (1, 1280)


def test_a_faster_rcnn_overfits_a_few_boxes():
    body = build_randwire(regime="compact", channels=8, nodes=5, image_size=32).body
    backbone = nn.Sequential(body, FeaturePyramidNetwork(body.channels, 16))
    backbone.out_channels = 16
    detector = FasterRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=AnchorGenerator(((8,), (12,), (16,)), ((1.0,),) * 3),
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 3, 2),
        box_head=TwoMLPHead(16 * 3 * 3, 128),
        box_predictor=FastRCNNPredictor(128, num_classes=3),
        rpn_batch_size_per_image=16,  # among the usual 256 anchors, the one or two on a box would hardly count
        rpn_post_nms_top_n_train=32,
        rpn_post_nms_top_n_test=32,
    )
    images, targets = torch.zeros(4, 3, 32, 32), []
    for number, (x, y) in enumerate([(2, 3), (15, 4), (6, 17), (18, 16)]):
        images[number, number % 2, y : y + 12, x : x + 12] = 1
        targets.append({"boxes": torch.tensor([[x, y, x + 12.0, y + 12]]), "labels": torch.tensor([1 + number % 2])})
    optimizer = torch.optim.Adam(detector.parameters(), 3e-3, foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)  # or else the boxes never settle
    for _ in range(150):
        optimizer.zero_grad()
        sum(detector(list(images), targets).values()).backward()
        optimizer.step()
        schedule.step()
    for found, target in zip(detector.eval()(list(images)), targets, strict=True):
        assert found["labels"][0] == target["labels"]
        assert box_iou(found["boxes"][:1], target["boxes"]) > 0.7
