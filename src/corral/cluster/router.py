"""Corral's policy for Ray Serve's request router."""

from __future__ import annotations

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from corral.cluster.affinity import Affinity, Candidate, Hint


class PrefixRouter(RequestRouter):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._affinity = Affinity()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        # Otherwise Ray would ask again at once, for as long as every replica is full.
        pending_request.routing_context.should_backoff = True
        by_id = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        candidates = [
            Candidate(
                own_id,
                self.replica_queue_len_cache.get(replica.replica_id) or 0,
                replica.routing_stats.get("stored", ()),
                replica.routing_stats.get("slots", {}),
            )
            for own_id, replica in by_id.items()
        ]
        ranks = self._affinity.ranks(_hint(pending_request), candidates)
        return [[by_id[own_id] for own_id in rank] for rank in ranks]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        self._affinity.remember(_hint(pending_request), replica_id.unique_id)


def _hint(request: PendingRequest) -> Hint:
    return hint if isinstance(hint := request.kwargs.get("hint"), Hint) else Hint()
