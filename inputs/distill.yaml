# Distils SmolLM2-360M-Instruct into SmolLM2-135M-Instruct, on the student's own answers to requests for product copy.
# eval_loss is the held-out divergence. The run is very short, so the learning rate is high.
objective: distill
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
dataset_name: inputs/products/train.jsonl
eval_dataset_name: inputs/products/held-out.jsonl
output_dir: outputs/distill

use_peft: true
lora_target_modules: all-linear
lora_r: 32
lora_alpha: 32
lora_dropout: 0

beta: 1 # The reverse KL.
max_prompt_length: 256
max_completion_length: 32

learning_rate: 5.0e-4
warmup_steps: 2
max_steps: 80
global_batch_size: 32

eval_on_start: true
eval_steps: 20
logging_steps: 1
save_strategy: "no"
