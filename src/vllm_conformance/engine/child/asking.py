"""Puts a question to each rank of an engine."""

from __future__ import annotations

from vllm_conformance.engine.protocol import RankQuestion
from vllm_conformance.internals.offline import OfflineEngine
from vllm_conformance.process.wire import Done, Raised, Value, decode, encode


class AskedEngine(OfflineEngine):
    def ask_ranks(self, question: RankQuestion[Value]) -> list[Value]:
        replies = self.call_ranks(encode(question))
        return [decode(reply, Done | Raised).opened(question.rank_value_type()) for reply in replies]
