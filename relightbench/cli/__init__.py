"""The command line. Commands import their dependencies lazily, so that `--help` is fast."""

import atexit
import gc
import sys

import click

from relightbench.cli import data, demo, explain, inference, papers, ranking, scoring, training
from relightbench.errors import RelightbenchError
from relightbench.io.text_tables import escape_unprintable
from relightbench.version import __version__


class _ErrorReportingGroup(click.Group):
    """Prints errors that the user can correct without a traceback."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (RelightbenchError, OSError) as error:
            message = "\n".join(map(escape_unprintable, str(error).splitlines()))
            raise click.ClickException(message) from error
        except Exception as error:
            from relightbench.utils.resources import is_out_of_memory

            if not is_out_of_memory(error):
                raise
            raise click.ClickException(
                "Out of memory. Allocate more, use --jobs 1 when scoring, or reduce batch_size or "
                "size when training."
            ) from error


def _skip_final_garbage_collection() -> None:
    # Mitsuba, and torch through Triton, use nanobind, which reports frozen objects as leaks.
    if sys.modules.keys().isdisjoint({"mitsuba", "torch", "triton"}):
        gc.freeze()


@click.group(cls=_ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="relightbench")
def main() -> None:
    """Score, train and rank methods on scene relighting benchmarks."""
    # At the default threshold, garbage collection takes 0.2 s while torch and Numba are imported.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_garbage_collection)


for _command in (
    ranking.leaderboard,
    ranking.compare,
    explain.explain,
    ranking.report,
    ranking.codabench,
    papers.table,
    papers.figure,
    demo.demo,
    scoring.evaluate,
    scoring.validate,
    data.benchmarks,
    data.data,
    training.baselines,
    training.train_baseline,
    inference.run,
    inference.predict,
):
    main.add_command(_command)
