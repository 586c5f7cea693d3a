"""Curates problems outside a run, into a file. In a run, `data.pipeline` does the same."""

import json
from pathlib import Path
from typing import Any

from ding_llm.buffer.curriculum.task_pipeline import curate, is_configured
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.data.readers import read_rows
from ding_llm.data.stored_images import NamedImages
from ding_llm.errors import InputError, first_line
from ding_llm.storage.run_folder import to_json

from .config import StorageConfig, TaskPipelineConfig


class TaskPipeline:
    """Writes the curated rows of its inputs to `output.jsonl`. For a run's config: `data.path` to `<out>/tasks`."""

    def __init__(self, config: ConfigLike | TaskPipelineConfig) -> None:
        self._cfg: Config | None = None
        if not isinstance(config, TaskPipelineConfig):
            self._cfg = cfg = load_config(config)
            config = TaskPipelineConfig(**cfg.data.pipeline.model_dump(), output=StorageConfig(path=f"{cfg.out}/tasks"))
        self.config = config
        self._output = Path(self.convert_pipeline_config(config)["output_dir"]).expanduser() / "output.jsonl"
        self._partial = self._output.with_name(".output.partial")
        if self._output.exists():
            raise InputError(f"{self._output} exists already. Choose another output, or remove it.")
        if not config.inputs and self._cfg is None:
            raise InputError("The task pipeline has nothing to read. Set its inputs.")

    @staticmethod
    def convert_pipeline_config(config: TaskPipelineConfig) -> dict[str, Any]:
        if config.output is None or not config.output.path:
            raise InputError("The task pipeline has nowhere to write. Set the path of its output.")
        same = config.model_dump(include={"config_path", "inputs", "target_fields", "priority_weights", "top_k"})
        operators = [{operator.name: operator.args} for operator in config.operators]
        return {
            "pipeline_type": "task",
            "operators": operators,
            "np": config.num_process,
            "output_dir": config.output.path,
        } | same

    def process(self) -> dict[str, int]:
        if self._cfg is None:
            parts = [read_rows(path, columns=self.config.target_fields) for path in self.config.inputs]
            rows = curate(self.config, ", ".join(self.config.inputs), [row for _, part in parts for row in part])
        else:
            rows = curate(self.config, *read_rows(None, data=self._cfg.data), self._cfg.data.prompt_key)
        self._output.parent.mkdir(parents=True, exist_ok=True)
        images = NamedImages()
        with self._partial.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(to_json(row, images)) + "\n" for _, row in rows)
        images.write(self._output.parent)
        self._partial.replace(self._output)
        return {"sample_num": len(rows)}

    def close(self) -> None:
        """Remove what a failed `process` left. Data-Juicer itself ends with each call."""
        self._partial.unlink(missing_ok=True)


def check_and_run_task_pipeline(config: ConfigLike | TaskPipelineConfig) -> dict[str, int]:
    """Run the config's task pipeline, if it has one."""
    if not isinstance(config, TaskPipelineConfig) and not is_configured(load_config(config).data.pipeline):
        return {}
    pipeline = TaskPipeline(config)
    try:
        return pipeline.process()
    except Exception as error:
        raise RuntimeError(f"The task pipeline failed: {first_line(error)}") from error
    finally:
        pipeline.close()
