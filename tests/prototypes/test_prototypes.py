import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from torch.utils.data import DataLoader, TensorDataset

from paattack_plugin import Encoder, PAAttack, Prototypes
from paattack_plugin.prototypes import clustering, faiss_calls
from paattack_plugin.prototypes.sampling import sampled_stream
from tests import tiny


def labels_of(prototypes):
    return torch.tensor([image.cluster for image in prototypes.guidance])


def grouped_tokens(count=60, groups=5, shape=(6, 16)):
    truth = torch.arange(count) % groups
    return 3 + 4 * torch.randn(groups, *shape)[truth] + torch.randn(count, *shape), truth


@pytest.mark.parametrize("shape", [(6, 16), (2, 8)], ids=["wide", "tall"])
def test_prototypes_are_the_clusters_mean_unit_tokens(shape):
    tokens, truth = grouped_tokens(shape=shape)
    built = Prototypes.from_features(tokens, k=5)
    assert built.settings["components"] == min(59, shape[0] * shape[1])
    for group in range(5):
        (label,) = labels_of(built)[truth == group].unique()
        torch.testing.assert_close(built.tokens[label], F.normalize(tokens[truth == group], dim=-1).mean(0))


def test_streamed_pca_and_k_means_match_scikit_learn(tmp_path, monkeypatch):
    monkeypatch.setattr(clustering, "_VALUES_PER_CHUNK", 2000)
    tokens = np.memmap(tmp_path / "tokens", np.float16, "w+", shape=(90, 6, 16))
    tokens[:] = grouped_tokens(90, groups=12)[0].numpy()
    built = Prototypes.from_features(tokens, k=6, pca_dim=8)
    scores, labels = (
        PCA(8, svd_solver="full").fit_transform(tokens.reshape(90, -1).astype(float)),
        labels_of(built).numpy(),
    )
    distances = np.linalg.norm(scores - np.stack([scores[labels == label].mean(0) for label in labels]), axis=1)
    np.testing.assert_allclose([image.distance for image in built.guidance], distances, rtol=1e-2)
    assert (distances**2).sum() < 1.05 * KMeans(6, n_init=10, random_state=0).fit(scores).inertia_


def test_duplicates(vit):
    x = tiny.images(3).repeat(4, 1, 1, 1)
    assert sorted(labels_of(Prototypes.build(vit, x, k=3)).bincount().tolist()) == [4, 4, 4]
    assert Prototypes.build(vit, x[:1], k=1).tokens.isfinite().all()
    for build in (lambda: Prototypes.build(vit, x, k=4), lambda: Prototypes.from_features(x[:, 0], k=4)):
        with pytest.raises(ValueError, match="4 distinct guidance images, but there are 3"):
            build()


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (torch.full((30, 2, 2), torch.nan), "NaN"),
        (torch.arange(120.0).view(30, 2, 2).index_fill(0, torch.tensor(28), torch.inf), "image 28 are NaN or inf"),
        (torch.ones(30, 4), r"\(m, N, d\)"),
        (torch.ones(1, 2, 2).expand(10**6, 2, 2), "over the limit"),
    ],
)
def test_bad_features(tokens, message):
    with pytest.raises(ValueError, match=message):
        Prototypes.from_features(tokens)


def test_every_kind_of_source_gives_the_same_prototypes(vit, tmp_path):
    x = tiny.images(8)
    folder = tiny.write_images(tmp_path, [f"{index}.png" for index in range(8)], (32, 32))
    dataset = TensorDataset(x, torch.arange(8))
    expected = Prototypes.from_features(Encoder(vit).tokens(x), k=3)
    hashes = set()
    for source in (
        *(x, folder, str(folder), sorted(folder.iterdir()), [tiny.pillow(image) for image in x]),
        *(DataLoader(sorted(map(str, folder.iterdir())), 3), DataLoader(list(x), 3, collate_fn=list)),
        *(dataset, DataLoader(dataset, 3), DataLoader(list(x), 2), list(x.split(3)), [{"image": i} for i in x]),
    ):
        built = Prototypes.build(vit, source, k=3, precision="fp32")
        torch.testing.assert_close(built.tokens, expected.tokens, atol=1e-5, rtol=0)
        hashes.add(tuple(image.content_hash for image in built.guidance))
    assert len(hashes) == 1


def test_max_images_is_a_seeded_sample(vit):
    def names(seed):
        return [image.name for image in Prototypes.build(vit, tiny.images(30), 2, max_images=6, seed=seed).guidance]

    assert len(names(0)) == 6
    assert names(0) == names(0) != names(1)


def test_a_loader_is_sampled_and_reads_only_its_sample(vit):
    x, read = tiny.images(60), []

    def collate(items):
        read.extend(items)
        return x[items]

    expected = Prototypes.build(vit, x, 2, max_images=6, seed=3)
    for shuffle in (False, True):
        built = Prototypes.build(vit, DataLoader(range(60), 4, shuffle, collate_fn=collate), 2, max_images=6, seed=3)
        assert torch.equal(built.tokens, expected.tokens)
    assert len(read) == 12


def test_a_stream_is_sampled_evenly_even_if_endless(vit):
    pictures = [tiny.pillow(tiny.images(1, (9 + index % 7, 9), index)[0]) for index in range(20)]
    named = list(enumerate(pictures))
    drawn = [pair for seed in range(200) for pair in sampled_stream(named, 5, seed)]
    assert all(picture.tobytes() == pictures[index].tobytes() for index, picture in drawn)
    assert np.abs(np.bincount([index for index, _ in drawn]) - 50).max() < 22
    endless = Prototypes.build(vit, itertools.cycle(tiny.images(50).split(5)), 2, max_images=4)
    assert max(int(image.name[1:]) for image in endless.guidance) > 50


def test_copies_of_guidance_images_are_recognised(vit, tmp_path):
    pictures = [tiny.pillow(image) for image in tiny.images(40, (120, 160))]
    plain = Image.new("RGB", (32, 32), "red")
    Prototypes.build(vit, [*pictures[:20], plain], k=2).save(tmp_path / "p")
    prototypes = Prototypes.load(tmp_path / "p")
    for index, picture in enumerate(pictures):
        picture.resize((90, 70)).save(tmp_path / "copy.jpg", quality=60)
        assert prototypes.recognises(Image.open(tmp_path / "copy.jpg")) == (index < 20)
    assert prototypes.recognises(plain)
    assert not prototypes.recognises(Image.new("RGB", (32, 32), (250, 0, 0)))


def test_bare_tokens_need_the_layer_before_clips_final_norm():
    model, bare = tiny.open_clip_model(), torch.randn(3, 16, 32)
    with pytest.raises(ValueError, match="feature_layer=-1"):
        PAAttack(model, bare)
    PAAttack(Encoder(model, feature_layer=-1), bare)
    PAAttack(model, Prototypes.from_features(bare, k=2))


@pytest.mark.gpu
def test_k_means_on_a_gpu_finds_the_same_clusters():
    tokens, _ = grouped_tokens()
    on_cpu, on_gpu = (labels_of(Prototypes.from_features(tokens, k=5, device=device)) for device in ("cpu", "cuda:0"))
    assert torch.equal(on_cpu[:, None] == on_cpu, on_gpu[:, None] == on_gpu)


def test_failure_leaves_no_file_and_restores_the_model(vit, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    weight = vit.train().blocks[0].attn.qkv.weight
    with pytest.raises(ValueError, match="must not be normalised"):
        Prototypes.build(vit, [*tiny.images(4), tiny.normalize(tiny.images(1)[0])], k=2, batch_size=2)
    assert not list(tmp_path.iterdir())
    assert vit.training
    assert vit.blocks[0].attn.qkv.weight is weight
    assert torch.is_grad_enabled()


def test_synthetic_prototypes_repeat_and_differ_from_each_other(vit):
    first, again, other = (Prototypes.synthetic(vit, k=4, count=16, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first.tokens, again.tokens)
    assert not torch.equal(first.tokens, other.tokens)
    assert torch.pdist(first.tokens.flatten(1)).min() > 0.1


def test_file_keeps_everything(prototypes, vit, tmp_path, x):
    prototypes.save(tmp_path / "p.safetensors")
    loaded = Prototypes.load(tmp_path / "p.safetensors")
    assert torch.equal(loaded.tokens, prototypes.tokens)
    assert (loaded.settings, loaded.guidance) == (prototypes.settings, prototypes.guidance)
    assert loaded.encoder == Encoder(vit).identity(weights=True)
    torch.save(prototypes.tokens, tmp_path / "bare.pt")
    expected = PAAttack(vit, prototypes, steps=2, seed=0)(x)
    for path in (tmp_path / "p.safetensors", str(tmp_path / "bare.pt")):
        assert torch.equal(PAAttack(vit, path, steps=2, seed=0)(x), expected)


def test_format_version_1_opens():
    loaded = Prototypes.load(Path(__file__).with_name("version_1.safetensors"))
    assert loaded.tokens.shape == (3, 16, 32)
    assert len(loaded.guidance) == 8
    loaded.check_fits(Encoder(tiny.vit()))


def test_damaged_and_newer_files(prototypes, tmp_path):
    path = tmp_path / "p.safetensors"
    prototypes.save(path)
    content = path.read_bytes()
    for spoiled in (b"", content[:-9], content[:-1] + b"\x01", content.replace(b"resolution", b"revolution")):
        path.write_bytes(spoiled)
        with pytest.raises(ValueError, match=r"damaged.*rebuild"):
            Prototypes.load(path)
    safetensors.torch.save_file(
        {"other": torch.ones(1)}, path, {"format": "paattack-prototypes", "format_version": "4"}
    )
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        Prototypes.load(path)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pt_files_run_no_code(tmp_path):
    torch.save(Payload(tmp_path / "ran"), tmp_path / "p.pt")
    with pytest.raises(ValueError, match="no code"):
        Prototypes.load(tmp_path / "p.pt")
    assert not (tmp_path / "ran").exists()


def test_import_loads_no_faiss_or_optional_library():
    code = "import json, sys, paattack_plugin; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert not {"faiss", "transformers", "open_clip", "skimage", "matplotlib"} & set(loaded)


def test_as_on_macos_faiss_runs_in_a_process_of_its_own(monkeypatch):
    features = torch.randn(12, 4, 8)
    expected = Prototypes.from_features(features, k=3)
    monkeypatch.setattr(faiss_calls, "NEEDS_OWN_PROCESS", True)
    monkeypatch.setitem(sys.modules, "faiss", None)  # importing it here would fail
    assert torch.equal(Prototypes.from_features(features, k=3).tokens, expected.tokens)
