# GRPO on the demo's questions, small enough for one core. Add --reward_command or --reward_model_path, as
# tools/demo-online does. The run is very short, so the learning rate is high.
objective: grpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: inputs/demo/one-sentence.jinja
dataset_name: inputs/demo/train.jsonl
eval_dataset_name: inputs/demo/held-out.jsonl
output_dir: outputs/demo-online/grpo

use_peft: true
lora_target_modules: all-linear
lora_dropout: 0

max_prompt_length: 256
max_completion_length: 32
temperature: 0.7
beta: 0.2
use_bias_correction_kl: false
num_generations: 4

learning_rate: 2.0e-4
max_steps: 24
global_batch_size: 16

eval_on_start: true
eval_steps: 8
eval_samples: 160 # Every held-out answer.
logging_steps: 1
save_strategy: "no"
