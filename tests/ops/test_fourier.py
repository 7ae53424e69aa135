import numpy as np
import pytest
from support.gpu_tools import check_op, floats


def parts(z):
    return [np.stack([z.real, z.imag], -1).astype(np.float32)]


@pytest.mark.parametrize("length", [5, 12, 1080])
def test_the_signal_is_cut_or_padded_to_the_length(config, length):
    x = floats(2, max(7, length - 9), 2) / 16
    want = parts(np.fft.fft(x.astype(np.float64) @ [1, 1j], length))
    check_op(config, "DFT", x, length, fixed=[1], want=want)


@pytest.mark.parametrize("length", [8, 9])
def test_a_real_signal_from_half_a_spectrum(config, length):
    x = floats(5, 3, 2)
    want = np.fft.irfft(x.astype(np.float64) @ [1, 1j], length, 0)[..., None].astype(np.float32)
    check_op(config, "DFT", x, length, 0, inverse=1, onesided=1, want=[want])


def test_stft(config):
    x, window = floats(2, 40, 1), floats(10)
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 10, 1)[:, ::7]
    want = parts(np.fft.rfft(frames.astype(np.float64) * window))
    check_op(config, "STFT", x, 7, window, fixed=[1, 2], want=want)
