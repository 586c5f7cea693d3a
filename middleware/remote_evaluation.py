from ding_llm.distributed.evaluator import RemoteEvaluation  # noqa: F401
