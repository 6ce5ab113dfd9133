"""The GPU path. Its graphs run on the CPU provider everywhere, and on CUDA where there is a GPU."""

import gc
import sys
import weakref
from contextlib import contextmanager
from functools import partial

import numpy as np
import onnxruntime
import pytest

from sensord.audio.levels import compute_levels
from sensord.audio.spectrum import MelConfig, Spectrogram, compute_spectrogram
from sensord.model import cuda, cuda_backend, cuda_preflight, device_selection
from sensord.model.archive import STARTER_MODEL_PATH, read_model
from sensord.model.cuda import CudaDevice, load_cuda
from sensord.model.cuda_backend import CudaBackend
from sensord.model.gpu_graphs import pad_convolutions
from sensord.model.runtime import CPU_PROVIDER, CUDA_PROVIDER, CudaUnavailableError, create_session
from sensord.model.tagger import Tagger
from tests.support.models import BURST_GRAPH, MEMBER, write_test_model
from tests.support.sounds import make_audio, make_noise, make_tone

SUPPORTED_GPU = CudaDevice("Test GPU", (7, 5), (13, 0))


def get_cuda_error():
    try:
        load_cuda()
    except CudaUnavailableError as error:
        return str(error)
    return None


CUDA_ERROR = get_cuda_error()
needs_cuda = pytest.mark.skipif(bool(CUDA_ERROR), reason=f"needs an NVIDIA GPU: {CUDA_ERROR}")


@pytest.fixture(params=[CPU_PROVIDER, pytest.param(CUDA_PROVIDER, marks=needs_cuda)])
def provider(request, monkeypatch):
    """Make `device="cuda"` use this provider."""
    if request.param == CPU_PROVIDER:
        monkeypatch.setattr("sensord.model.device_selection.load_cuda", lambda: SUPPORTED_GPU)
        monkeypatch.setattr(cuda_preflight, "PREFLIGHT_COMMAND", ["true"])
        monkeypatch.setattr(cuda_backend, "CudaBackend", partial(CudaBackend, provider=CPU_PROVIDER))
    return request.param


@pytest.fixture
def model_path(tmp_path):
    return write_test_model(tmp_path / "model.zip", BURST_GRAPH)


def measure_clips(tagger, clips):
    return tagger.measure_batch([tagger.preprocess_audio(clip) for clip in clips])


@pytest.mark.parametrize(
    ("mel", "rate", "seconds"),
    [
        (MelConfig(bands=128, high_hz=7800), 48_000, 3),
        (MelConfig(), 44_100, 2),
        (MelConfig(), 8_000, 35),
        (MelConfig(window=512, hop=256, low_hz=0, high_hz=16_000), 16_000, 2),
    ],
)
def test_front_end_matches_cpu(provider, model_path, mel, rate, seconds):
    audio = make_audio(
        make_noise(seconds, rate, rms=1e-3) + make_tone(40, seconds, rate, amplitude=0.3) + 0.1, rate
    )
    actual = CudaBackend(read_model(model_path), provider).compute_spectrogram(audio, mel)
    expected = compute_spectrogram(audio, mel)
    np.testing.assert_allclose(actual.mel_power, expected.mel_power, rtol=0.02, atol=1e-8)
    for name in "step_laeq_dbfs", "step_lamax_dbfs":
        levels = (getattr(compute_levels(spectrogram), name) for spectrogram in (actual, expected))
        np.testing.assert_allclose(*levels, atol=0.011)


def test_pad_convolutions_preserves_outputs(provider):
    model = read_model(STARTER_MODEL_PATH)
    graph = model.files[model.manifest.members[0].gpu_graph]
    original, padded = create_session(graph, provider), create_session(pad_convolutions(graph, 640), provider)
    for frame_count in 32, 96, 608, 640:
        features = np.random.default_rng(0).normal(-10, 10, (1, frame_count, 128)).astype(np.float32)
        feed = {"features": features, "context": np.zeros((1, 16), np.float32)}
        for actual, expected in zip(padded.run(None, feed), original.run(None, feed), strict=True):
            np.testing.assert_allclose(actual, expected, atol=0.005)


def test_pad_convolutions_gives_each_convolution_one_shape():
    import onnx

    model = read_model(STARTER_MODEL_PATH)
    padded = onnx.load_from_string(pad_convolutions(model.files[model.manifest.members[0].gpu_graph], 640))
    names = [node.input[0] for node in padded.graph.node if node.op_type == "Conv"]
    padded.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    session = create_session(padded.SerializeToString(), CPU_PROVIDER)
    feeds = (
        {"features": np.zeros((1, count, 128), np.float32), "context": np.zeros((1, 16), np.float32)}
        for count in (32, 224, 640)
    )
    assert names
    assert len({tuple(tensor.shape for tensor in session.run(names, feed)) for feed in feeds}) == 1


@pytest.mark.usefixtures("provider")
def test_measure_batch_matches_cpu_for_mixed_durations(model_path):
    cpu, gpu = Tagger.load(model_path, "cpu"), Tagger.load(model_path, "cuda")
    clips = [
        make_audio(make_noise(seconds, 8000, seed=seed) * (np.arange(seconds * 8000) > 4000 * seed), 8000)
        for seed, seconds in enumerate([1, 1, 2, 10, 10, 25, 10])
    ]
    for actual, expected in zip(measure_clips(gpu, clips * 6), measure_clips(cpu, clips) * 6, strict=True):
        assert actual.tags == pytest.approx(expected.tags, abs=0.002)
        assert [(span.start, span.end) for span in actual.spans] == [(s.start, s.end) for s in expected.spans]
    assert gpu.device == "cuda"


@needs_cuda
@pytest.mark.parametrize("count", [1, 5, 40])
def test_starter_on_cuda_matches_cpu_for_any_batch_size(count):
    cpu, gpu = Tagger.load(device="cpu"), Tagger.load(device="cuda")
    clips = [make_audio(make_noise(10 if seed % 3 else 2, seed=seed)) for seed in range(count)]
    for actual, expected in zip(measure_clips(gpu, clips), measure_clips(cpu, clips), strict=True):
        assert actual.tags == pytest.approx(expected.tags, abs=0.1)  # int8 against float16.
    assert gpu.device == "cuda"


@pytest.mark.usefixtures("provider")
def test_ensemble_has_one_session_per_member(tmp_path, monkeypatch):
    model = read_model(write_test_model(tmp_path / "model.zip", members=[MEMBER] * 11, head="head"))
    sessions, create = [], onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda *a, **k: sessions.append(a) or create(*a, **k)
    )
    cuda_backend.CudaBackend(model)
    assert len(sessions) == 11


@contextmanager
def replace_backend_method(name, function):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CudaBackend, name, function)
        yield


def raise_device_error(*_):
    raise RuntimeError("CUDA failure 719: unspecified launch failure")


@pytest.mark.usefixtures("provider")
@pytest.mark.parametrize("method", ["compute_spectrogram", "run_member"])
def test_cuda_failure_repeats_call_on_cpu_and_stays_there(model_path, method):
    tagger, clip = Tagger.load(model_path, "cuda"), make_audio(make_noise(2))
    with replace_backend_method(method, raise_device_error):
        tags = tagger.tag(clip)
    assert tags == pytest.approx(Tagger.load(model_path, "cpu").tag(clip), abs=0.002)
    assert (tagger.device, "launch failure" in tagger.device_reason) == ("cpu", True)


@pytest.mark.usefixtures("provider")
def test_cuda_failure_does_not_destroy_sessions(model_path):
    tagger = Tagger.load(model_path, "cuda")
    backend_reference = weakref.ref(tagger._backend)
    with replace_backend_method("run_member", raise_device_error):
        tagger.tag(make_audio(make_noise(1)))
    del tagger
    gc.collect()
    assert backend_reference() is not None


@pytest.mark.usefixtures("provider")
def test_non_finite_spectrogram_is_recomputed_on_cpu(model_path, monkeypatch):
    tagger, clip = Tagger.load(model_path, "cuda"), make_audio(make_noise(2))
    monkeypatch.setattr(cuda_backend, "prepare_samples", lambda audio, _: (audio.samples * np.nan, 48_000))
    assert (
        tagger.preprocess_audio(clip).levels == Tagger.load(model_path, "cpu").preprocess_audio(clip).levels
    )
    assert tagger.device == "cuda"


def assert_cuda_is_rejected(model_path, message):
    tagger = Tagger.load(model_path, "auto")
    assert tagger.device == "cpu"
    assert message in tagger.device_reason
    with pytest.raises(CudaUnavailableError, match=message):
        Tagger.load(model_path, "cuda")


@pytest.mark.usefixtures("provider")
@pytest.mark.parametrize(
    ("mel_gain", "level_gain", "message"),
    [(1.1, 1, "different mel power"), (1, 1.01, "different A-weighted")],
)
def test_load_rejects_inaccurate_front_end(model_path, mel_gain, level_gain, message):
    def compute_scaled_spectrogram(_, audio, mel):
        spectrogram = compute_spectrogram(audio, mel)
        return Spectrogram(mel_gain * spectrogram.mel_power, level_gain * spectrogram.a_weighted_power)

    with replace_backend_method("compute_spectrogram", compute_scaled_spectrogram):
        assert_cuda_is_rejected(model_path, message)


@pytest.mark.usefixtures("provider")
@pytest.mark.parametrize(("row_count", "frame_count"), [(1, 640), (9, 640), (2, 32)])
def test_load_rejects_incorrect_probabilities_for_any_shape(model_path, row_count, frame_count):
    run_member = CudaBackend.run_member

    def run_faulty_member(backend, index, inputs):
        is_faulty = inputs["features"].shape[:2] == (row_count, frame_count)
        return [1 - output if is_faulty else output for output in run_member(backend, index, inputs)]

    with replace_backend_method("run_member", run_faulty_member):
        assert_cuda_is_rejected(model_path, "different probabilities")


@pytest.mark.usefixtures("provider")
def test_load_accepts_starter():
    assert Tagger.load(device="cuda").device == "cuda"


@pytest.mark.parametrize("error", [AttributeError("undefined symbol"), ImportError("undefined symbol")])
def test_load_converts_unexpected_library_error(model_path, monkeypatch, error):
    def raise_error():
        raise error

    monkeypatch.setattr(device_selection, "load_cuda", raise_error)
    assert_cuda_is_rejected(model_path, "undefined symbol")


@pytest.mark.usefixtures("provider")
@pytest.mark.parametrize(
    ("script", "timeout_s", "message"),
    [
        ("echo cannot load cudnnCreate >&2; kill -KILL $$", 60, "(Killed): cannot load cudnnCreate"),
        ("exec sleep 60", 0.05, "timed out"),
    ],
)
def test_auto_selects_cpu_if_preflight_crashes_or_hangs(model_path, monkeypatch, script, timeout_s, message):
    monkeypatch.setattr(cuda_preflight, "PREFLIGHT_COMMAND", ["sh", "-c", script])
    monkeypatch.setattr(cuda_preflight, "PREFLIGHT_TIMEOUT_S", timeout_s)
    tagger = Tagger.load(model_path, "auto")
    assert tagger.device == "cpu"
    assert message in tagger.device_reason


def test_preflight_passes_for_working_backend(model_path, monkeypatch):
    script = f"""
from functools import partial
from sensord.model import cuda_backend, cuda_preflight
cuda_backend.CudaBackend = partial(cuda_backend.CudaBackend, provider={CPU_PROVIDER!r})
cuda_preflight.load_cuda = lambda: None
cuda_preflight.main()
"""
    if CUDA_ERROR:
        monkeypatch.setattr(cuda_preflight, "PREFLIGHT_COMMAND", [sys.executable, "-c", script])
    assert cuda_preflight.run_preflight(read_model(model_path)) is None


@pytest.mark.skipif(not CUDA_ERROR, reason="needs a machine with no GPU")
def test_preflight_reports_error_of_child_process(model_path):
    with pytest.raises(CudaUnavailableError) as raised:
        cuda_preflight.run_preflight(read_model(model_path))
    assert CUDA_ERROR in str(raised.value)


@pytest.mark.usefixtures("provider")
def test_float16_overflow_repeats_only_that_call_on_cpu(model_path, monkeypatch):
    tagger, clip = Tagger.load(model_path, "cuda"), make_audio(make_noise(1))
    monkeypatch.setattr(cuda_backend.BatchedGraph, "compute_outputs", lambda *_: [np.full((1, 4), np.nan)])
    assert tagger.tag(clip) == Tagger.load(model_path, "cpu").tag(clip)
    assert tagger.device == "cuda"


@pytest.mark.usefixtures("provider")
@pytest.mark.parametrize(("cuda_rate", "expected"), [(1e-3, "cpu"), (1e12, "cuda")])
def test_auto_selects_faster_device(model_path, monkeypatch, cuda_rate, expected):
    monkeypatch.setattr("sensord.model.device_selection.measure_throughput", lambda *_: cuda_rate)
    tagger = Tagger.load(model_path, "auto")
    assert tagger.device == expected
    assert "segments/s" in tagger.device_reason


@pytest.mark.parametrize(
    ("device", "message"),
    [
        (CudaDevice("GTX 1080", (6, 1), (13, 0)), r"GTX 1080, compute capability 6\.1.*7\.5 or higher"),
        (CudaDevice("T4", (7, 5), (12, 8)), r"CUDA 12\.8.*driver 580 or newer"),
    ],
)
def test_unsupported_gpu_falls_back_for_auto_and_raises_for_cuda(model_path, monkeypatch, device, message):
    monkeypatch.setattr(cuda, "find_cuda_device", lambda: device)
    tagger = Tagger.load(model_path, "auto")
    assert (tagger.device, device.name in tagger.device_reason) == ("cpu", True)
    with pytest.raises(CudaUnavailableError, match=f"set to cuda, but.*{message}"):
        Tagger.load(model_path, "cuda")


@pytest.mark.skipif(not CUDA_ERROR, reason="needs a machine with no GPU")
def test_load_without_gpu_falls_back_for_auto(model_path):
    tagger = Tagger.load(model_path, "auto")
    assert (tagger.device, tagger.device_reason) == ("cpu", CUDA_ERROR)
