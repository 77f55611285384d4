"""Every architecture in plain float64 NumPy, with no cache and no code of pymoe's.

A source gives `keys` (without the architecture's prefix), `tensor(name, shape)` and `has(name)`. Values are
[tokens, ...], and attention sees the whole sequence at once.
"""

import numpy as np


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def softmax(x):
    odds = np.exp(x - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def swiglu(gate, up):
    return silu(gate) * up


def geglu(gate, up):
    return gelu(gate) * up


def shifted_glu(gate, up):
    gate = np.minimum(gate, 7)
    return gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)


def limited(c):
    return (lambda gate, up: np.minimum(silu(gate), c) * np.clip(up, -c, c)) if c else swiglu


def squared_relu(_, up):
    return np.maximum(up, 0) ** 2


def cut(x, heads):
    return x.reshape(len(x), heads, -1)


def flat(x):
    return x.reshape(len(x), -1)


def attend(q, k, v, scale=None, window=0, chunk=0, sinks=None):
    """[tokens, heads, width] each."""
    p, t = np.ogrid[: len(q), : len(q)]
    visible = (t <= p) & (t > p - (window or len(q))) & (t // (chunk or len(q)) == p // (chunk or len(q)))
    answers = []
    for head in range(q.shape[1]):
        group = head // (q.shape[1] // k.shape[1])
        scores = np.where(visible, q[:, head] @ k[:, group].T * (scale or q.shape[2] ** -0.5), -np.inf)
        sink = np.full((len(q), 1), -np.inf if sinks is None else sinks[head])
        answers.append(softmax(np.hstack([scores, sink]))[:, :-1] @ v[:, group])
    return np.stack(answers, 1)


def delta_rule(q, k, v, decay, strength):
    """`decay` is [tokens, heads, 1 or key width]."""
    owners = np.arange(v.shape[1]) % k.shape[1]
    q, k = (x[:, owners] / np.sqrt((x[:, owners] ** 2).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    state, answers = np.zeros((v.shape[1], k.shape[2], v.shape[2])), []
    for t in range(len(v)):
        state = state * decay[t][:, :, None]
        error = v[t] - np.einsum("hk,hkv->hv", k[t], state)
        state = state + k[t][:, :, None] * (strength[t][:, None] * error)[:, None]
        answers.append(np.einsum("hk,hkv->hv", q[t], state) / k.shape[2] ** 0.5)
    return np.array(answers)


class Reference:
    """One forward pass. It runs the experts that `forced` names by layer, and leaves its own choice in `chosen`."""

    def __init__(self, source, ids, schedule=None, forced=None):
        self.source, self.ids, self.schedule, self.forced = source, np.asarray(ids), schedule, forced or {}
        self.layer, self.prefix, self.chosen = None, "", {}
        self.positions = np.arange(len(ids))[:, None, None]
        self.width = self.key("embedding_length")
        self.depth = self.key("block_count") - self.key("nextn_predict_layers", 0)
        h = self.tensor("token_embd.weight", source.vocab_size, self.width)[self.ids]
        h = getattr(self, source.architecture.replace("-", "_"))(h)
        logits = self.linear(
            "output" if self.has("output") else "token_embd", self.norm("output_norm", h), source.vocab_size
        )
        cap = self.key("final_logit_softcapping", 0)
        self.logits = cap * np.tanh(logits / cap) if cap else logits / self.key("logit_scale", 1)

    # Reading the file.

    def key(self, name, default=None):
        value = self.source.keys[name] if default is None else self.source.keys.get(name, default)
        return value[self.layer] if isinstance(value, list | np.ndarray) else value

    def has(self, name):
        return self.source.has(self.prefix + name) or self.source.has(f"{self.prefix}{name}.weight")

    def tensor(self, name, *shape):
        return self.source.tensor(self.prefix + name, shape)

    def layers(self):
        for layer in range(self.depth):
            self.layer, self.prefix = layer, f"blk.{layer}."
            yield layer
        self.layer, self.prefix = None, ""

    # Small steps.

    def linear(self, name, x, rows, expert=(), experts=()):
        y = x @ self.tensor(f"{name}.weight", *experts, rows, x.shape[-1])[expert].T
        if self.has(f"{name}.scale") and name != "ffn_gate_inp":
            y = y * self.tensor(f"{name}.scale", *experts or [1])[expert]
        return y + self.tensor(f"{name}.bias", *experts, rows)[expert] if self.has(f"{name}.bias") else y

    def rms(self, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + self.key("attention.layer_norm_rms_epsilon"))

    def norm(self, name, x):
        return self.rms(x) * self.tensor(f"{name}.weight", x.shape[-1])

    def rope(self, x, adjacent=False, suffix="", divided=True, magnitude=None):
        r = self.key(f"rope.dimension_count{suffix}", x.shape[-1])
        theta, j = self.key(f"rope.freq_base{suffix}", self.key("rope.freq_base", 10000)), np.arange(r // 2)
        frequencies, s, m = theta ** (-2 * j / r), self.key("rope.scaling.factor", 1), 1
        if divided and self.source.has("rope_freqs.weight"):
            frequencies = frequencies / self.source.tensor("rope_freqs.weight", (r // 2,))
        if self.key("rope.scaling.type", "") == "yarn":
            betas = np.array([self.key("rope.scaling.yarn_beta_fast", 32), self.key("rope.scaling.yarn_beta_slow", 1)])
            low, high = (
                r * np.log(self.key("rope.scaling.original_context_length") / (2 * np.pi * betas)) / np.log(theta**2)
            )
            if self.key("rope.scaling.yarn_truncate", self.source.architecture != "gpt-oss"):
                low, high = np.floor(low), np.ceil(high)
            t = np.clip((j - max(low, 0)) / max(min(high, r - 1) - max(low, 0), 0.001), 0, 1)
            frequencies, m = frequencies * (1 - t + t / s), magnitude or 1 + 0.1 * np.log(s)
        else:
            frequencies = frequencies / s
        first, second = (2 * j, 2 * j + 1) if adjacent else (j, j + r // 2)
        turned, x = (x[..., first] + 1j * x[..., second]) * m * np.exp(1j * self.positions * frequencies), x.copy()
        x[..., first], x[..., second] = turned.real, turned.imag
        return x

    def convolve(self, name, x, *shape):
        taps = self.key("ssm.conv_kernel")
        kernel = self.tensor(f"{name}.weight", *shape or x.shape[1:], taps).reshape(-1, taps)
        padded = np.vstack([np.zeros((taps - 1, x.shape[1])), x])
        y = sum(kernel[:, j] * padded[j : j + len(x)] for j in range(taps))
        return silu(y + self.tensor(f"{name}.bias", x.shape[1]) if self.has(f"{name}.bias") else y)

    # Attention.

    @property
    def heads(self):
        return self.key("attention.head_count")

    def project(self, x, query_parts=1):
        d = self.key("attention.key_length", self.width // self.heads)
        groups = self.key("attention.head_count_kv", self.heads)
        q = cut(self.linear("attn_q", x, self.heads * d * query_parts), self.heads)
        k = cut(self.linear("attn_k", x, groups * d), groups)
        return q, k, cut(self.linear("attn_v", x, groups * self.key("attention.value_length", d)), groups)

    def normalized(self, q, k):
        return self.norm("attn_q_norm", q), self.norm("attn_k_norm", k)

    def merge(self, heads):
        return self.linear("attn_output", flat(heads), self.width)

    def attention(self, h, adjacent=False, qk_norm=False, **options):
        q, k, v = self.project(self.norm("attn_norm", h))
        q, k = self.normalized(q, k) if qk_norm else (q, k)
        return self.merge(attend(self.rope(q, adjacent), self.rope(k, adjacent), v, **options))

    def latent_attention(self, x):
        """With keys and values expanded for each head, which pymoe never does."""
        heads, rank, turned = self.heads, self.key("attention.kv_lora_rank"), self.key("rope.dimension_count")
        plain, value = self.key("attention.key_length_mla") - turned, self.key("attention.value_length_mla")
        if query_rank := self.key("attention.q_lora_rank", 0):
            narrow = self.norm("attn_q_a_norm", self.linear("attn_q_a", x, query_rank))
            q = cut(self.linear("attn_q_b", narrow, heads * (plain + turned)), heads)
        else:
            q = cut(self.linear("attn_q", x, heads * (plain + turned)), heads)
        c, shared = np.split(self.linear("attn_kv_a_mqa", x, rank + turned), [rank], axis=1)
        c, mu = self.norm("attn_kv_a_norm", c), self.key("rope.scaling.yarn_log_multiplier", 0)
        q[..., plain:], shared = (self.rope(y, True, magnitude=bool(mu)) for y in (q[..., plain:], shared[:, None]))
        k = np.einsum("hrn,tr->thn", self.tensor("attn_k_b.weight", heads, rank, plain), c)
        v = np.einsum("hvr,tr->thv", self.tensor("attn_v_b.weight", heads, value, rank), c)
        scale = (1 + mu * np.log(self.key("rope.scaling.factor", 1))) ** 2 / (plain + turned) ** 0.5
        steps = self.positions // self.key("attention.temperature_length", 1)
        q = q * (1 + self.key("attention.temperature_scale", 0) * np.log1p(steps))
        return attend(q, np.concatenate([k, shared.repeat(heads, 1)], axis=2), v, scale)

    # Feed-forward networks.

    def network(self, x, suffix, width, act, *expert):
        if self.has(f"ffn_gate_up{suffix}"):
            gate, up = np.split(self.linear(f"ffn_gate_up{suffix}", x, 2 * width, *expert), 2, axis=1)
        else:
            gate = None if act is squared_relu else self.linear(f"ffn_gate{suffix}", x, width, *expert)
            up = self.linear(f"ffn_up{suffix}", x, width, *expert)
        return self.linear(f"ffn_down{suffix}", act(gate, up), x.shape[1], *expert)

    def dense(self, x, act=swiglu):
        return self.network(x, "", self.key("feed_forward_length"), act)

    @property
    def expert_width(self):
        return self.key("expert_feed_forward_length", 0) or self.key("feed_forward_length")

    def shared(self, x, act=swiglu, gated=False):
        width = self.key("expert_shared_feed_forward_length", self.expert_width * self.key("expert_shared_count", 1))
        y = self.network(x, "_shexp", width, act)
        return y * sigmoid(self.linear("ffn_gate_inp_shexp", x, 1)) if gated else y

    def routed(self, x, score=softmax, renormalize=True, act=swiglu, u=None, weights_input=False):
        experts, groups = self.key("expert_count"), self.key("expert_group_count", 1)
        count = self.key("expert_used_count") if self.schedule is None else self.schedule[self.layer]
        scores = score(self.linear("ffn_gate_inp", x if u is None else u, experts))
        ranks = scores + self.tensor("exp_probs_b.bias", experts) if self.has("exp_probs_b.bias") else scores
        if groups > 1:
            worth = np.sort(cut(ranks, groups))[..., -1 if score is softmax else -2 :].sum(-1)
            places = np.argsort(np.argsort(-worth, kind="stable"))
            ranks = np.where(
                (places < self.key("expert_group_used_count")).repeat(experts // groups, 1), ranks, -np.inf
            )
        self.chosen[self.layer] = np.argsort(-ranks, kind="stable")[:, :count]
        picks = self.forced.get(self.layer, self.chosen[self.layer])
        weights = np.take_along_axis(scores, picks, 1)
        weights = weights / (weights.sum(1, keepdims=True) + 1e-20 if renormalize else 1)
        weights, y = weights * self.key("expert_weights_scale", 1), np.zeros_like(x)
        for expert in np.unique(picks):
            tokens, w = np.nonzero(picks == expert)[0], weights[picks == expert][:, None]
            before, after = (w, 1) if weights_input else (1, w)
            y[tokens] += after * self.network(before * x[tokens], "_exps", self.expert_width, act, expert, [experts])
        return y

    def routed_by_keys(self, x, **options):
        unstated = 1 if self.source.architecture == "deepseek2" and not self.has("exp_probs_b.bias") else 2
        score = {1: softmax, 2: sigmoid}[self.key("expert_gating_func", unstated)]
        return self.routed(x, score, self.key("expert_weights_norm", False), **options)

    @property
    def is_dense(self):
        return self.layer < self.key("leading_dense_block_count", 0)

    # The architectures, from the embedding to the last residual.

    def llama(self, h):
        for _ in self.layers():
            h = h + self.attention(h, adjacent=True)
            h = h + (self.routed if self.key("expert_count", 0) else self.dense)(self.norm("ffn_norm", h))
        return h

    def granitemoe(self, h):
        h, residual = h * self.key("embedding_scale"), self.key("residual_scale")
        for _ in self.layers():
            h = h + residual * self.attention(h, adjacent=True, scale=self.key("attention.scale"))
            x = self.norm("ffn_norm", h)
            h = h + residual * (self.routed(x) + (self.shared(x) if self.has("ffn_up_shexp") else 0))
        return h

    def qwen3moe(self, h):
        for _ in self.layers():
            h = h + self.attention(h, qk_norm=True)
            h = h + self.routed(self.norm("ffn_norm", h))
        return h

    def qwen2moe(self, h):
        for _ in self.layers():
            h = h + self.attention(h)
            x = self.norm("ffn_norm", h)
            h = h + self.routed(x, renormalize=False) + self.shared(x, gated=True)
        return h

    def olmoe(self, h):
        for _ in self.layers():
            q, k, v = self.project(self.norm("attn_norm", h))
            whole_q, whole_k = self.normalized(flat(q), flat(k))
            h = h + self.merge(attend(self.rope(whole_q.reshape(q.shape)), self.rope(whole_k.reshape(k.shape)), v))
            h = h + self.routed(self.norm("ffn_norm", h), renormalize=False)
        return h

    def glm4moe(self, h):
        for _ in self.layers():
            h = h + self.attention(h, qk_norm=self.has("attn_q_norm"))
            x = self.norm("post_attention_norm", h)
            h = h + (self.dense(x) if self.is_dense else self.routed_by_keys(x) + self.shared(x))
        return h

    def gpt_oss(self, h):
        for layer in self.layers():
            window = self.key("attention.sliding_window") * (
                (layer + 1) % self.key("attention.sliding_window_pattern", 2) > 0
            )
            h = h + self.attention(h, window=window, sinks=self.tensor("attn_sinks.weight", self.heads))
            h = h + self.routed(self.norm("post_attention_norm", h), act=shifted_glu)
        return h

    def llama4(self, h):
        for layer in self.layers():
            q, k, v = self.project(self.norm("attn_norm", h))
            if self.key("attention.rope_pattern", (layer + 1) % 4):
                q, k = self.rope(q, True), self.rope(k, True)
                q, k = (q, k) if self.key("expert_count") == 128 else (self.rms(q), self.rms(k))
                h = h + self.merge(attend(q, k, v, chunk=8192))
            else:
                h = h + self.merge(attend(q * (1 + 0.1 * np.log1p((self.positions + 1) // 8192)), k, v))
            x = self.norm("ffn_norm", h)
            if (layer + 1) % self.key("interleave_moe_layer_step"):
                h = h + self.dense(x)
            else:
                h = h + self.routed(x, sigmoid, renormalize=False, weights_input=True) + self.shared(x)
        return h

    def beam(self, h):
        def blend(y, i):
            return h * np.sqrt((i - 1) / i) + y / np.sqrt(i)

        for layer in self.layers():
            x = self.norm("attn_norm", h)
            q, k, v = self.project(x)
            q, k = self.normalized(q, k)
            if self.key("attention.sliding_window_pattern"):
                q, k = self.rope(q, suffix="_swa"), self.rope(k, suffix="_swa")
                o = attend(q, k, v, window=self.key("attention.sliding_window"))
            else:
                growth = 1 + (self.positions + 1) / self.key("attention.temperature_length", 2048)
                o = attend(q * growth ** self.key("attention.temperature_scale", 0.1), k, v)
            gate = cut(x @ self.tensor("attn_gate.weight", o[0].size, self.width).T, self.heads)
            o = o * sigmoid(gate + self.tensor("attn_gate.bias", self.heads)[:, None])
            h = blend(self.norm("post_attention_norm", self.merge(o)), 2 * layer + 2)
            y = (self.dense if self.is_dense else self.routed_by_keys)(self.norm("ffn_norm", h))
            h = blend(self.norm("post_ffw_norm", y), 2 * layer + 3)
        return h

    def deepseek2(self, h):
        for _ in self.layers():
            h = h + self.merge(self.latent_attention(self.norm("attn_norm", h)))
            x = self.norm("ffn_norm", h)
            h = h + (self.dense(x) if self.is_dense else self.routed_by_keys(x) + self.shared(x))
        return h

    def instella_moe(self, full):
        early = full
        for _ in self.layers():
            x, n = self.norm("attn_norm", early), self.norm("ffn_norm", full)
            o = flat(self.latent_attention(x))
            early = full + self.merge(o * sigmoid(self.linear("attn_gate", x, o.shape[1])))
            early = early + (self.dense if self.is_dense else self.shared)(n)
            full = early if self.is_dense else early + self.routed_by_keys(n)
        return full

    def gemma4(self, h):
        h, caches, extra_width = h * self.width**0.5, {}, self.key("embedding_length_per_layer_input")
        if extra_width:
            size = self.depth * extra_width
            looked_up = cut(
                self.tensor("per_layer_token_embd.weight", self.source.vocab_size, size)[self.ids], self.depth
            )
            projected = cut(self.linear("per_layer_model_proj", h, size), self.depth) / self.width**0.5
            extra = (extra_width**0.5 * looked_up + self.norm("per_layer_proj_norm", projected)) / 2**0.5
        for layer in self.layers():
            h = h + self.norm("post_attention_norm", self.gemma_attention(self.norm("attn_norm", h), caches))
            y = self.dense(self.norm("ffn_norm", h), geglu)
            if self.key("expert_count", 0):
                u = self.rms(h) * self.tensor("ffn_gate_inp.scale", self.width) / self.width**0.5
                routed = self.routed(self.norm("pre_ffw_norm_2", h), act=geglu, u=u)
                y = self.norm("post_ffw_norm_1", y) + self.norm("post_ffw_norm_2", routed)
            h = h + self.norm("post_ffw_norm", y)
            if extra_width:
                gated = gelu(self.linear("inp_gate", h, extra_width)) * extra[:, layer]
                h = h + self.norm("post_norm", self.linear("proj", gated, self.width))
            h = h * (self.tensor("layer_output_scale.weight", 1) if self.has("layer_output_scale") else 1)
        return h

    def gemma_attention(self, x, caches):
        local, groups = bool(self.key("attention.sliding_window_pattern")), self.key("attention.head_count_kv")
        rope = {"suffix": "_swa" * local, "divided": not local}
        d = self.key("attention.key_length" + "_swa" * local)
        q = self.rope(self.norm("attn_q_norm", cut(self.linear("attn_q", x, self.heads * d), self.heads)), **rope)
        if self.layer < self.depth - self.key("attention.shared_kv_layers", 0):
            k = cut(self.linear("attn_k", x, groups * d), groups)
            v = cut(self.linear("attn_v", x, groups * d), groups) if local or self.has("attn_v") else k
            caches[local] = self.rope(self.norm("attn_k_norm", k), **rope), self.rms(v)
        return self.merge(attend(q, *caches[local], scale=1, window=local * self.key("attention.sliding_window")))

    def nemotron_h_moe(self, h):
        for _ in self.layers():
            x = self.norm("attn_norm", h)
            if not self.key("feed_forward_length"):
                h = h + (self.merge(attend(*self.project(x))) if self.key("attention.head_count_kv") else self.mamba(x))
                continue
            latent = self.key("moe_latent_size", 0)
            y = self.routed_by_keys(self.linear("ffn_latent_down", x, latent) if latent else x, act=squared_relu, u=x)
            h = h + (self.linear("ffn_latent_up", y, self.width) if latent else y) + self.shared(x, squared_relu)
        return h

    def mamba(self, x):
        inner, heads, groups, n = (
            self.key(f"ssm.{k}") for k in ("inner_size", "time_step_rank", "group_count", "state_size")
        )
        z, u, dt = np.split(self.linear("ssm_in", x, 2 * inner + 2 * groups * n + heads), [inner, -heads], axis=1)
        values, b, c = np.split(self.convolve("ssm_conv1d", u), [inner, inner + groups * n], axis=1)
        b, c = (cut(part, groups).repeat(heads // groups, 1) for part in (b, c))
        values, steps = cut(values, heads), np.logaddexp(0, dt + self.tensor("ssm_dt.bias", heads))[..., None, None]
        y, state = values * self.tensor("ssm_d", heads, 1), 0
        for t, step in enumerate(steps):
            state = np.exp(step * self.tensor("ssm_a", heads, 1)[..., None]) * state
            state = state + step * values[t][:, :, None] * b[t][:, None]
            y[t] += np.einsum("hpn,hn->hp", state, c[t])
        y = self.rms(cut(flat(y) * silu(z), groups)) * self.tensor("ssm_norm.weight", groups, inner // groups)
        return self.linear("ssm_out", flat(y), self.width)

    def qwen35moe(self, h):
        for layer in self.layers():
            x = self.norm("attn_norm", h)
            if self.key("attention.recurrent_layers", (layer + 1) % self.key("full_attention_interval", 4)):
                h = h + self.qwen_delta_net(x)
            else:
                both, k, v = self.project(x, query_parts=2)
                q, gate = np.split(both, 2, axis=2)
                q, k = self.normalized(q, k)
                h = h + self.merge(attend(self.rope(q), self.rope(k), v) * sigmoid(gate))
            x = self.norm("post_attention_norm", h)
            h = h + self.routed(x) + self.shared(x, gated=True)
        return h

    def qwen_delta_net(self, x):
        groups, heads, n = (self.key(f"ssm.{key}") for key in ("group_count", "time_step_rank", "state_size"))
        u = self.convolve("ssm_conv1d", self.linear("attn_qkv", x, (2 * groups + heads) * n))
        q, k, v = np.split(cut(u, 2 * groups + heads), [groups, 2 * groups], axis=1)
        rate = np.logaddexp(0, self.linear("ssm_alpha", x, heads) + self.tensor("ssm_dt.bias", heads))
        decay = np.exp(self.tensor("ssm_a", heads) * rate)[..., None]
        o = self.norm("ssm_norm", delta_rule(q, k, v, decay, sigmoid(self.linear("ssm_beta", x, heads))))
        return self.linear("ssm_out", flat(o) * silu(self.linear("attn_gate", x, heads * n)), self.width)

    def bailingmoe3(self, h):
        for _ in self.layers():
            x = self.norm("attn_norm", h)
            if self.key("attention.head_count_kv"):
                h = h + self.merge(
                    self.latent_attention(x) * sigmoid(self.linear("attn_gate", x, self.heads))[..., None]
                )
            else:
                h = h + self.merge(self.bailing_delta_net(x))
            x = self.norm("ffn_norm", h)
            routed_act, shared_act = (limited(self.key(f"swiglu_clamp_{kind}", 0)) for kind in ("exp", "shexp"))
            h = h + (
                self.dense(x) if self.is_dense else self.routed_by_keys(x, act=routed_act) + self.shared(x, shared_act)
            )
        return h

    def bailing_delta_net(self, x):
        heads, size = self.heads, self.heads * self.key("kda.head_dim")
        q, k, v = (
            cut(self.convolve(f"ssm_conv1d_{n}", self.linear(f"attn_{n}", x, size), 1, size, 1), heads) for n in "qkv"
        )
        f = cut(self.linear("ssm_f_a", x, size) + self.tensor("ssm_dt.bias", size), heads)
        decay = np.exp(self.key("kda.gate_lower_bound") * sigmoid(self.tensor("ssm_a", heads, 1) * f))
        o = self.norm("ssm_norm", delta_rule(q, k, v, decay, sigmoid(self.linear("ssm_beta", x, heads))))
        return flat(o) * sigmoid(self.linear("ssm_g_a", x, size))
