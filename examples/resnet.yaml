seed_everything: 0
trainer:
  max_steps: 80
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_gpustats.GPUStatsMonitor
