from ding_llm.distributed.collect_ahead import restore_settings as _restore_settings  # noqa: F401
