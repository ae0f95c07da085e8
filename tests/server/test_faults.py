"""A batch on two replicas, a cluster and PostgreSQL, while their processes are killed."""

import itertools
import random
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
import sqlalchemy as sa

import tilewright as tw
from db import tables
from db.connection import Database
from db.jobs import ACTIVE, JobQueue
from tests.building import matmul
from tests.postgres import free_port
from tests.processes import Daemon, wait_for

KILLS = 20


def kill_runner(server):
    def runners():
        found = []
        for child in server.children():
            with suppress(psutil.NoSuchProcess):
                found += [child] * ("tuner.jobs.process:RunnerService" in child.cmdline())
        return found

    assert server.address
    wait_for(runners)[0].kill()


@pytest.mark.slow
def test_twenty_kills_and_a_restart_of_postgresql_lose_nothing(postgres):
    rng, seen = random.Random(0), set()
    with ExitStack() as stack:
        database = stack.enter_context(Database(postgres.new_database(), patience_s=30))
        queue = JobQueue(database)
        cluster = stack.enter_context(Daemon("cluster", "--port", 0)).address
        options = ["--db", database.location, "--cluster", cluster, "--lease-seconds", 4]
        servers = [
            stack.enter_context(Daemon("serve", "--port", free_port(), *options)) for _ in range(2)
        ]
        workers = [stack.enter_context(Daemon("worker", cluster)) for _ in range(2)]
        client = stack.enter_context(tw.Client(servers[0].address))
        sizes, jobs = itertools.count(40), []

        def more_trials():
            """It keeps a batch under way, and checks that no stored trial has gone."""
            if not any(queue.get(job)[0].state in ACTIVE for job in jobs):
                jobs.append(
                    client.submit([matmul(next(sizes), 48, 32) for _ in range(4)], trials=120)["id"]
                )
            with database.reading() as connection:
                rows = connection.execute(
                    sa.select(tables.trials.c.task_key, tables.trials.c.schedule_key)
                ).all()
            assert len(set(rows)) == len(rows) and seen <= set(rows)
            is_more = len(rows) > len(seen)
            seen.update(rows)
            return is_more

        for number in range(KILLS):
            wait_for(more_trials, 180)
            time.sleep(rng.uniform(0, 0.3))
            victim = rng.choice(workers if number % 3 == 0 else servers)
            if number % 3 == 1:
                kill_runner(victim)
            else:
                victim.kill()
                victim.start()
            if number == KILLS // 2:
                postgres.stop()
                postgres.start()

        ended = [client.wait(job, 240) for job in jobs]
        assert [job["state"] for job in ended] == ["succeeded"] * len(jobs)
        assert all(result["checked"] for job in ended for result in job["results"])
        assert all(job["trials"] == 120 for job in ended)
        assert seen <= {
            (t["schedule_id"], tw.Schedule.from_json(t["schedule"]).key)
            for j in jobs
            for t in client.trials(j)
        }
    # Leaving the stack has checked that every process ever seen under a daemon has ended.
