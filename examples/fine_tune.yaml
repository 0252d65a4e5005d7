seed_everything: 0
trainer:
  max_epochs: 2
  limit_train_batches: 30
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_gpustats.GPUStatsMonitor
