"""Chat templates in the styles of well-known models, on the tiny tokenizer's special tokens."""

SMOLLM2 = (
    "{% for message in messages %}{% if loop.first and messages[0]['role'] != 'system' %}"
    "{{ '<|start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|end|>\n' }}{% endif %}"
    "{{'<|start|>' + message['role'] + '\n' + message['content'] + '<|end|>' + '\n'}}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)
# Trims, always has a system turn, writes tool results as JSON, and ends a call with another token.
LLAMA3 = """{{- bos_token + '<|start|>system\n\nToday: never\n' -}}
{%- for tool in tools or [] -%}{{- tool | tojson(indent=1) -}}{%- endfor -%}
{%- if messages[0].role == 'system' -%}{{- messages[0].content | trim -}}
{%- set messages = messages[1:] -%}{%- endif -%}
{{- '<|end|>' -}}
{%- for m in messages -%}
  {%- if 'tool_calls' in m -%}
    {%- set f = m.tool_calls[0].function -%}
    {{- '<|start|>assistant\n\n{"name": "' + f.name + '", "parameters": ' + f.arguments | tojson + '}</s>' -}}
  {%- elif m.role == 'tool' -%}{{- '<|start|>ipython\n\n' + m.content | tojson + '<|end|>' -}}
  {%- else -%}{{- '<|start|>' + m.role + '\n\n' + m.content | trim + '<|end|>' -}}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|start|>assistant\n\n' -}}{%- endif -%}"""
# Keeps reasoning only after the last question, and gives the last answer an empty one.
QWEN3 = """{%- set ns = namespace(asked=-1) -%}
{%- for m in messages -%}{%- if m.role == 'user' -%}{%- set ns.asked = loop.index0 -%}{%- endif -%}{%- endfor -%}
{%- for m in messages -%}
  {{- '<|start|>' + m.role + '\n' -}}
  {%- if m.role == 'assistant' -%}
    {%- set thought = m.reasoning_content or
      (m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '') -%}
    {%- if loop.index0 > ns.asked -%}{{- '<think>\n' + thought.strip('\n') + '\n</think>\n\n' -}}{%- endif -%}
    {{- m.content.split('</think>')[-1].lstrip('\n') -}}
  {%- else -%}{{- m.content -}}{%- endif -%}
  {{- '<|end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|start|>assistant\n' -}}{%- endif -%}"""
# No system role, another name for the assistant, and strict alternation.
GEMMA = """{{- bos_token -}}
{%- set first = messages[0].content + '\n\n' if messages[0].role == 'system' else '' -%}
{%- for m in messages[(1 if first else 0):] -%}
  {%- if (m.role == 'user') != (loop.index0 % 2 == 0) -%}{{- raise_exception('roles must alternate') -}}{%- endif -%}
  {{- '<|start|>' + ('user' if m.role == 'user' else 'model') + '\n' + (first if loop.first else '') -}}
  {{- m.content | trim + '<|end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|start|>model\n' -}}{%- endif -%}"""
# No generation prompt, and the system text moves into the last question.
MISTRAL = """{{- bos_token -}}
{%- for m in messages if m.role != 'system' -%}
  {%- if m.role == 'user' -%}
    {{- '[INST] ' + (messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' else '') -}}
    {{- m.content + '[/INST]' -}}
  {%- else -%}{{- ' ' + m.content | trim + eos_token -}}{%- endif -%}
{%- endfor -%}"""
STYLES = {"smollm2": SMOLLM2, "llama3": LLAMA3, "qwen3": QWEN3, "gemma": GEMMA, "mistral": MISTRAL}
