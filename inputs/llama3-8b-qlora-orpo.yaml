# ORPO with QLoRA on 4 x T4, which have 14.5 GiB each and no bf16. Give it your pairs with --dataset_name.
objective: orpo
model_name_or_path: meta-llama/Meta-Llama-3-8B
chat_template: inputs/plain-chat.jinja # The base model has none.
output_dir: outputs/llama3-8b-qlora-orpo
precision: fp16
max_length: 1024
max_prompt_length: 512

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear
load_in_4bit: true

optim: paged_adamw_8bit
learning_rate: 8.0e-6
warmup_steps: 10
num_train_epochs: 1
global_batch_size: 32
per_device_train_batch_size: 2
eval_fraction: 0.01
eval_steps: 0.2
