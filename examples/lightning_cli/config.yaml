seed_everything: 0
model:
  width: 32
  batch_size: 16
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.02}
lr_scheduler:
  class_path: torch.optim.lr_scheduler.ExponentialLR
  init_args: {gamma: 0.9}
trainer:
  max_epochs: 4
  deterministic: true
  precision: bf16-mixed
  accumulate_grad_batches: 2
  gradient_clip_val: 1.0
  log_every_n_steps: 5
  enable_progress_bar: false
  logger:
    class_path: TensorBoardLogger
    init_args: {save_dir: .}
  callbacks:
    - class_path: anomaly.integrations.lightning.AnomalyCallback
      init_args:
        on_anomaly: skip
        callbacks:
          - class_path: anomaly.callbacks.TensorBoard
    - class_path: EarlyStopping
      init_args: {monitor: train_loss, patience: 3}
    - class_path: ModelCheckpoint
      init_args: {monitor: train_loss, save_last: true}
    - class_path: LearningRateMonitor
