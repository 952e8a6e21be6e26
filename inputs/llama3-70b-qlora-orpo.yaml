# ORPO with QLoRA on 2 cards of 24 GiB, with every way to save memory. Give it your pairs with --dataset_name.
objective: orpo
model_name_or_path: meta-llama/Meta-Llama-3-70B-Instruct
output_dir: outputs/llama3-70b-qlora-orpo
max_length: 1024

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear
load_in_4bit: true
bnb_4bit_use_double_quant: true
offload_optimizer: true

learning_rate: 8.0e-6
warmup_steps: 10
num_train_epochs: 1
global_batch_size: 16
