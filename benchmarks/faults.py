"""Count lost and duplicated segments under faults, with a real broker, Redis and daemons.

python -m benchmarks.faults single|cluster
"""

from pathlib import Path
from typing import Annotated

import typer

from tests.support.faults import DeliveryAudit, run_cluster_failover, run_with_faults
from tests.support.rabbitmq import run_rabbitmq
from tests.support.servers import run_broker

ModelOption = Annotated[Path | None, typer.Option(resolve_path=True, help="Default: the starter model.")]
app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)


@app.command("single")
def run_single_daemon(
    model: ModelOption = None,
    segments: int = 20_000,
    kills: int = 20,
    broker_restarts: int = 5,
    redis_outages: int = 5,
    disconnects: Annotated[int, typer.Option("--cuts")] = 5,
    seed: int = 0,
    rabbitmq: Annotated[bool, typer.Option(help="Use the rabbitmq-server on PATH, not Mosquitto.")] = False,
) -> None:
    """One daemon, with SIGKILLs, broker restarts, disconnects, and Redis killed, full, stopped or paused."""
    faults = {
        "kills": kills,
        "broker_restarts": broker_restarts,
        "redis_outages": redis_outages,
        "disconnects": disconnects,
    }
    print(faults)
    start_broker = run_rabbitmq if rabbitmq else run_broker
    report_audit(run_with_faults(model, segments, seed=seed, run_broker=start_broker, **faults))


@app.command("cluster")
def run_cluster(model: ModelOption = None, segments: int = 6_000) -> None:
    """Three daemons on a three-node Redis Cluster: one is killed and restarted, and one drained."""
    audit, segment_counts = run_cluster_failover(model, segments)
    print(f"tagged by each daemon since its start, when the drain ended: {segment_counts}")
    report_audit(audit)


def report_audit(audit: DeliveryAudit) -> None:
    print(audit)
    raise typer.Exit(
        int(bool(audit.lost_count or audit.duplicate_count or audit.summarized_count != audit.timed_count))
    )


if __name__ == "__main__":
    app()
