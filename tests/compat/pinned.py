def on_each_member(comms, function, *args):
    """raft-dask's way to run a job: a task pinned to each worker, given the session's ID."""
    futures = [
        comms.client.submit(function, comms.sessionId, *args, workers=[worker], pure=False)
        for worker in comms.worker_addresses
    ]
    return [future.result(timeout=120) for future in futures]
