# The demo's training. run.sh adds the model, the data and the output folder.
lora_dim: 16
lora_alpha: 32
learning_rate: 2e-3
num_warmup_steps: 4
per_device_train_batch_size: 8
eval_steps: 10
