# Distils SmolLM2-360M-Instruct into SmolLM2-135M-Instruct, on the student's own answers to the demo's questions.
# eval_loss is the held-out divergence. The run is very short, so the learning rate is high.
objective: distill
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
dataset_name: inputs/demo/train.jsonl
eval_dataset_name: inputs/demo/held-out.jsonl
output_dir: outputs/distill

use_peft: true
lora_target_modules: all-linear
lora_dropout: 0

beta: 1 # The reverse KL.
max_prompt_length: 256
max_completion_length: 32

learning_rate: 5.0e-4
warmup_steps: 2
max_steps: 40
global_batch_size: 16

eval_on_start: true
eval_steps: 10
logging_steps: 1
save_strategy: "no"
