# DPO with QLoRA on one GPU of 48 GiB. Give it your pairs with --dataset_name.
objective: dpo
model_name_or_path: Qwen/Qwen3.5-27B
output_dir: outputs/qwen3.5-27b-qlora-dpo
max_length: 4096

use_peft: true
load_in_4bit: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear

learning_rate: 5.0e-6
lr_scheduler_type: cosine
warmup_steps: 10
num_train_epochs: 1
global_batch_size: 16
