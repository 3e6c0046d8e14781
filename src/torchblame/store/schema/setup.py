"""How the program has set up torch and its loaders."""

TABLES: dict[str, dict[str, str]] = {
    # Where one of `ProcessMeta.torch_settings` was changed: "threads", or "anomaly_detection" when
    # it was turned on. One row for each place.
    "setting_calls": {"setting": "string", "time_ns": "int64", "stack": "int32"},
    # Each time that a DataLoader starts its workers, in any step or none.
    "worker_starts": {
        "dataset": "int64",  # the same number for the same object
        "time_ns": "int64",
        # The wait for the workers and their first batch, less the making of that batch.
        "wait_ns": "int64",
        "setup_ns": "int64",  # the first worker's time before it began that batch
        "workers": "int32",
        "new_loader": "int8",  # 1: another DataLoader gave this dataset's last epoch
        "persistent": "int8",
        "stack": "int32",  # that asked for the first batch
        "init_stack": "int32",  # one frame, at the start of `worker_init_fn`
    },
    # The batches of token ids that a DataLoader gave in observed steps.
    "padding": {
        "time_ns": "int64",
        "rows": "int64",
        "width": "int64",
        "longest": "int64",  # row, without its padding
        "tokens": "int64",  # that are not padding
        "stack": "int32",
    },
}
