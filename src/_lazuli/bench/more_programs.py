"""Programs of the same kind as in `programs`, from science, vision, speech and control."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from _lazuli.bench.programs import Program, Step, mlp, training

MORE_PROGRAMS: dict[str, Program] = {}


def program(build: Program) -> Program:
    MORE_PROGRAMS[build.__name__] = build
    return build


@program
def molecular_dynamics(device: str) -> Step:
    """Soft spheres in a periodic box. The neighbour list is new at each step."""
    side = 8.0
    x = (torch.cartesian_prod(*[torch.arange(side)] * 3) + 0.1 * torch.randn(512, 3)).to(device)
    v = (0.5 * torch.randn(512, 3)).to(device)

    def nearest(offsets: Tensor) -> Tensor:
        return offsets - side * (offsets / side).round()

    def step(_: int) -> float:
        a, b = (nearest(x[:, None] - x).norm(dim=-1) < 2.5).triu(1).nonzero(as_tuple=True)
        for _ in range(5):
            at = x.detach().requires_grad_()
            distances = nearest(at[a] - at[b]).norm(dim=-1)
            energy = ((1 - (-2 * (distances - 1)).exp()) ** 2).sum()
            v.sub_(torch.autograd.grad(energy, at)[0], alpha=0.002)
            x.add_(v, alpha=0.002)
        return float(energy.item())

    return step


@program
def streaming_k_means(device: str) -> Step:
    centres, seen = torch.randn(64, 48).to(device), torch.ones(64, device=device)

    def step(_: int) -> float:
        points = torch.randn(random.randint(2000, 6000), 48).to(device)
        for _ in range(3):
            distances, labels = torch.cdist(points, centres).min(1)
            counts = torch.bincount(labels, minlength=64)
            sums = torch.zeros_like(centres).index_add_(0, labels, points)
            seen.add_(counts)
            centres.add_((sums - counts[:, None] * centres) / seen[:, None])
        return distances.mean().item()

    return step


def _suppress(boxes: Tensor, scores: Tensor) -> list[int]:
    """Greedy non-maximum suppression."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    order, kept = scores.argsort(descending=True), []
    while len(order):
        best, order = int(order[0]), order[1:]
        kept.append(best)
        low = torch.maximum(boxes[best, :2], boxes[order, :2])
        high = torch.minimum(boxes[best, 2:], boxes[order, 2:])
        shared = (high - low).clamp(min=0).prod(1)
        order = order[shared / (areas[best] + areas[order] - shared) < 0.3]
    return kept


@program
def detection(device: str) -> Step:
    """Images of any size, and suppression in a Python loop."""
    shapes = [(3, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 64, 1)]
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.GroupNorm(8, b), nn.SiLU())
        for a, b, stride in shapes
    ]
    model = nn.Sequential(*blocks, nn.Conv2d(64, 3, 1)).to(device)

    @torch.no_grad()
    def step(_: int) -> float:
        image = torch.randn(1, 3, random.randint(200, 400), random.randint(200, 400)).to(device)
        maps = model(image)[0]
        sides = (torch.arange(side, device=device) for side in maps.shape[1:])
        centres = torch.stack(torch.meshgrid(*sides, indexing="ij"), -1).flatten(0, 1)
        scores, chosen = maps[0].flatten().sigmoid().topk(40)
        reach = 8 * maps[1:].flatten(1).T[chosen].exp()
        boxes = torch.cat([centres[chosen] - reach, centres[chosen] + reach], 1)
        return float(scores[_suppress(boxes, scores)].sum().item())

    return step


@program
def speech_ctc(device: str) -> Step:
    front = nn.Sequential(nn.Conv1d(40, 96, 5, 2, 2), nn.GELU(), nn.Conv1d(96, 96, 3, 2, 1))
    gru, head = nn.GRU(96, 96, 2, batch_first=True), nn.Linear(96, 30)

    def loss(_: int) -> Tensor:
        frames, letters = torch.randint(100, 260, (8,)), torch.randint(5, 20, (8,))
        audio = torch.randn(8, 40, int(frames.max())).to(device)
        text = torch.randint(1, 30, (8, int(letters.max()))).to(device)
        scores = head(gru(front(audio).mT)[0]).log_softmax(-1)
        return F.ctc_loss(scores.transpose(0, 1), text, frames // 4, letters)

    return training(nn.ModuleList([front, gru, head]).to(device), loss)


@program
def radiance_field(device: str) -> Step:
    """Only the samples inside the scene reach the network."""
    field = mlp(36, 64, 64, 64, 4).to(device)
    frequencies = (2.0 ** torch.arange(6)).to(device)

    def loss(_: int) -> Tensor:
        origins, ways = torch.randn(2, 256, 1, 3).to(device)
        depths = torch.linspace(0, 2, 48, device=device) + torch.rand(256, 1, device=device) / 24
        points = 0.5 * origins + depths[..., None] * F.normalize(ways, dim=-1)
        inside = points.norm(dim=-1) < 1.2
        angles = (points[inside][..., None] * frequencies).flatten(1)
        raw = points.new_zeros(256, 48, 4)
        raw[inside] = field(torch.cat([angles.sin(), angles.cos()], 1))
        alpha = 1 - (-F.softplus(raw[..., 3]) * inside / 24).exp()
        clear = F.pad((1 - alpha + 1e-10).cumprod(1)[:, :-1], (1, 0), value=1)
        colours = ((alpha * clear)[..., None] * raw[..., :3].sigmoid()).sum(1)
        return F.mse_loss(colours, torch.rand(256, 3).to(device))

    return training(field, loss)


@program
def q_learning(device: str) -> Step:
    """Acts, stores into a replay buffer on the device, and learns from a sample of it."""
    online = mlp(32, 256, 256, 6).to(device)
    target = copy.deepcopy(online).requires_grad_(False)
    states, rewards = torch.zeros(100_000, 32, device=device), torch.zeros(100_000, device=device)
    actions = torch.zeros(100_000, dtype=torch.long, device=device)

    @torch.no_grad()
    def act(at: int) -> None:
        states[at] = seen = torch.randn(32).to(device)
        explores = random.random() < 0.2
        actions[at] = random.randrange(6) if explores else online(seen).argmax().item()
        rewards[at] = random.random()

    def loss(i: int) -> Tensor:
        for at in range(4 * i, 4 * i + 4):
            act(at)
        rows = torch.randint(4 * i + 3, (128,)).to(device)
        with torch.no_grad():
            for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
                slow.lerp_(fast, 0.005)
            wanted = rewards[rows] + 0.99 * target(states[rows + 1]).amax(1)
        values = online(states[rows]).gather(1, actions[rows, None])[:, 0]
        return F.smooth_l1_loss(values, wanted)

    return training(online, loss)


@program
def bayesian_optimization(device: str) -> Step:
    """A Gaussian process, whose data gain a point at each step."""
    x = torch.rand(100, 6).to(device)

    def matern(a: Tensor, b: Tensor) -> Tensor:
        r = 5**0.5 * ((a[:, None] - b).square().sum(-1) + 1e-12).sqrt()
        return (1 + r + r * r / 3) * (-r).exp()

    def step(_: int) -> float:
        nonlocal x
        y = (3 * x).sin().sum(1, keepdim=True)
        factor = torch.linalg.cholesky(matern(x, x) + 0.01 * torch.eye(len(x), device=device))
        candidates = torch.rand(1000, 6).to(device)
        cross = matern(x, candidates)
        mean = (cross.T @ torch.cholesky_solve(y, factor))[:, 0]
        explained = torch.linalg.solve_triangular(factor, cross, upper=False).square().sum(0)
        bound, best = (mean + 2 * (1 - explained).clamp(min=0).sqrt()).max(0)
        x = torch.cat([x, candidates[best][None]])
        return float(bound.item())

    return step


@program
def matrix_factorization(device: str) -> Step:
    """Pairwise ranking, on however many clicks have come in."""
    users, items = model = nn.ModuleList(nn.Embedding(n, 32) for n in (6000, 4000)).to(device)

    def loss(_: int) -> Tensor:
        who, liked, other = torch.randint(4000, (3, random.randint(500, 1500))).to(device)
        taste = users(who)
        margins = (taste * (items(liked) - items(other))).sum(1)
        return -F.logsigmoid(margins).mean() + 1e-4 * taste.square().sum(1).mean()

    return training(model, loss)


@program
def mixture_of_experts(device: str) -> Step:
    """Each expert takes the rows that chose it."""
    router, experts = nn.Linear(128, 8), nn.ModuleList(mlp(128, 256, 128) for _ in range(8))

    def loss(_: int) -> Tensor:
        x = torch.randn(512, 128).to(device)
        weights, chosen = router(x).softmax(1).topk(2)
        y = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            rows, ranks = torch.where(chosen == number)
            y.index_add_(0, rows, expert(x[rows]) * weights[rows, ranks, None])
        return F.mse_loss(y, x)

    return training(nn.ModuleList([router, experts]).to(device), loss)


@program
def diffusion_sampling(device: str) -> Step:
    """Requests for any number of images, with any number of denoising steps."""
    stem, clock, head = nn.Conv2d(1, 32, 3, 1, 1), mlp(1, 32, 32), nn.Conv2d(32, 1, 3, 1, 1)
    blocks = [
        nn.Sequential(nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, 1, 1)) for _ in range(4)
    ]
    nn.ModuleList([stem, clock, head, *blocks]).to(device)

    @torch.no_grad()
    def step(_: int) -> float:
        x = torch.randn(random.randint(1, 6), 1, 28, 28, device=device)
        for beta in torch.linspace(0.2, 0.01, random.randint(4, 10)).tolist():
            h = stem(x) + clock(torch.full((len(x), 1), beta, device=device))[..., None, None]
            for block in blocks:
                h = h + block(h)
            x = (x - beta * head(h)) / (1 - beta) ** 0.5 + beta**0.5 * torch.randn_like(x)
        return x.abs().mean().item()

    return step
