# ORPO with a LoRA adapter on 4-bit weights. Without load_in_4bit it is plain LoRA.
objective: orpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: inputs/demo/train.jsonl
eval_dataset_name: inputs/demo/held-out.jsonl
output_dir: outputs/qlora

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear
load_in_4bit: true
bnb_4bit_use_double_quant: true

learning_rate: 2.0e-4 # An adapter wants a higher rate than the whole model does.
warmup_steps: 2
num_train_epochs: 1
global_batch_size: 16
logging_steps: 1
