import pytest

from mlx_dataprep.settings.trainer import Trainer
from mlx_dataprep.trainer.job import Job, TrainerReport
from mlx_dataprep.training.failures import conclude
from mlx_dataprep.training.process import Exit

ALONE = Job(Trainer())
SEVERAL = Job(Trainer(), ranks=2, launcher=["--hosts=127.0.0.1,127.0.0.1"])
ABORT = "libc++abi: terminating due to uncaught exception: [METAL] Command buffer execution failed: "


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (ABORT + "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)", "--grad-checkpoint"),
        (ABORT + "Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)", "AGX"),
        ("[metal::malloc] Resource limit (499000) exceeded.", "batch widths"),
        (
            "[metal::malloc] Attempting to allocate 9 bytes which is greater than the maximum allowed buffer size",
            "4-bit",
        ),
    ],
)
def test_metal_errors_become_advice_whether_they_abort_or_raise(text, advice):
    assert advice in conclude(ALONE, TrainerReport(), Exit(-6, text)).message
    assert advice in conclude(ALONE, TrainerReport("failed", text), Exit(1)).message


@pytest.mark.parametrize(
    ("job", "report", "ended", "outcome", "words"),
    [
        (ALONE, TrainerReport("finished"), Exit(0), "finished", ""),
        (ALONE, TrainerReport("finished"), Exit(-11), "failed", "SIGSEGV"),
        (ALONE, TrainerReport(), Exit(0), "failed", "status 0"),
        (ALONE, TrainerReport(), Exit(-9), "failed", "lack of memory"),
        (ALONE, TrainerReport(), Exit(-9, interrupt=15), "interrupted", "SIGTERM"),
        (SEVERAL, TrainerReport(), Exit(0), "failed", "did not start"),
        (SEVERAL, TrainerReport("non-finite", "NaN"), Exit(0, "mlx-dataprep: rank 1: lost"), "non-finite", "NaN"),
        (
            SEVERAL,
            TrainerReport("failed", "lost"),
            Exit(0, "mlx-dataprep: rank 1: no copy\r\n"),
            "failed",
            "Rank 1: no copy",
        ),
        (
            SEVERAL,
            TrainerReport("failed", "own"),
            Exit(0, "mlx-dataprep: rank 1: [ring] connection lost"),
            "failed",
            "own",
        ),
        (SEVERAL, TrainerReport(), Exit(0, "Node with rank 1 exited with code 255"), "failed", "ssh"),
    ],
)
def test_outcomes(job, report, ended, outcome, words):
    concluded = conclude(job, report, ended)
    assert concluded.outcome == outcome
    assert words in concluded.message
