# DPO with LoRA on one H100. Give it your pairs with --dataset_name.
objective: dpo
model_name_or_path: google/gemma-4-26B-A4B-it
output_dir: outputs/gemma4-26b-a4b-lora-dpo
max_length: 4096

use_peft: true
lora_r: 16
lora_alpha: 32
# That is attention and the dense MLPs. A list with gate_up_proj and down_proj adapts the experts too.
lora_target_modules: all-linear

learning_rate: 5.0e-6
lr_scheduler_type: cosine
warmup_steps: 10
num_train_epochs: 1
global_batch_size: 16
