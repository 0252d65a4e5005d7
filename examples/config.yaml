seed_everything: 0
trainer:
  max_epochs: 3
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_gpustats.GPUStatsMonitor
      init_args:
        temperature: true
        stats: power, throttling, clocks, host
