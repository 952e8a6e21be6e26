# SFT with LoRA on one GPU of 24 GiB. The experts stay in MXFP4, as they are published. Give it your conversations with
# --dataset_name.
objective: sft
model_name_or_path: openai/gpt-oss-20b
output_dir: outputs/gpt-oss-20b-lora-sft
max_length: 4096

use_peft: true
lora_r: 8
lora_alpha: 16
# As in PEFT, all-linear would mean attention alone in this family. The last two are the experts.
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_up_proj, down_proj]

learning_rate: 2.0e-4
lr_scheduler_type: cosine
warmup_steps: 10
num_train_epochs: 1
global_batch_size: 16
