# ORPO with QLoRA on long rows, on 2 x A40 with 45 GiB each. Give it your pairs with --dataset_name.
objective: orpo
model_name_or_path: google/gemma-2-27b
chat_template: inputs/plain-chat.jinja # The base model has none.
output_dir: outputs/gemma2-27b-qlora-orpo
max_length: 4096

use_peft: true
lora_r: 32
lora_alpha: 16
lora_target_modules: all-linear
load_in_4bit: true

optim: adamw_bnb_8bit
learning_rate: 8.0e-6
lr_scheduler_type: cosine
warmup_steps: 10
num_train_epochs: 1
global_batch_size: 16
per_device_train_batch_size: 2
eval_fraction: 0.1
eval_steps: 0.25
