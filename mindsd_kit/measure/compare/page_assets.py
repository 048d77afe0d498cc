"""The comparison page's style sheet and its frame player."""

STYLE = """
:root { color-scheme: light dark; --page: #f5f6f9; --card: #fff; --text: #171b26; --soft: #5d6678; --line: #dfe3eb;
  --accent: #2148b8; --warn: #b5284f; }
@media (prefers-color-scheme: dark) { :root { --page: #101219; --card: #191c26; --text: #e9ecf3; --soft: #99a2b5;
  --line: #2d3242; --accent: #8ba7ff; --warn: #ff8fa8; } }
* { box-sizing: border-box; }
body { margin: 0 auto; padding: 36px 20px; max-width: 1120px; background: var(--page); color: var(--text);
  font: 15px/1.5 Inter, system-ui, sans-serif; font-variant-numeric: tabular-nums; overflow-wrap: anywhere; }
h1 { margin: 2px 0 4px; font-size: 28px; line-height: 1.25; letter-spacing: -.02em; }
h2 { margin: 0; font-size: 18px; letter-spacing: -.01em; }
h3 { margin: 0 0 8px; font-size: 14px; }
p { margin: 2px 0 16px; color: var(--soft); }
.brand { color: var(--accent); font-weight: 600; font-size: 13px; }
.warning { color: var(--warn); font-weight: 600; }
section, .figure { background: var(--card); border: 1px solid var(--line); border-radius: 12px; }
section { margin-top: 16px; padding: 20px 24px; }
.grid { display: grid; gap: 16px; grid-template-columns: repeat(auto-fit, minmax(min(var(--least), 100%), 1fr)); }
.figures { --least: 150px; gap: 12px; }
.figure { padding: 14px 16px; color: var(--soft); font-size: 13px; }
.figure b { display: block; color: var(--text); font-size: 26px; line-height: 1.35; letter-spacing: -.02em; }
.results { --least: 220px; }
.maps, .details { --least: 300px; gap: 16px 32px; }
.masks { display: grid; gap: 20px 16px; grid-template-columns: repeat(auto-fill, minmax(210px, 1fr)); }
figure { margin: 0; }
figcaption { margin-top: 6px; color: var(--soft); font-size: 13px; }
figcaption b { color: var(--text); }
img, svg { display: block; width: 100%; }
img { border-radius: 6px; }
.small img, .masks img { image-rendering: pixelated; }
.masks img { aspect-ratio: 1; border-radius: 3px; }
.legend { display: inline-flex; align-items: center; gap: 6px; margin-left: 10px; color: var(--soft);
  font-size: 12px; font-weight: 400; }
.legend i { width: 80px; height: 8px; border-radius: 4px; }
.player { display: flex; align-items: center; gap: 14px; margin: 16px 0; font-size: 13px; }
.player input { flex: 1; min-width: 0; accent-color: var(--accent); }
.player output { min-width: 140px; text-align: right; }
button { width: 72px; padding: 6px 0; border: 0; border-radius: 6px; background: var(--accent); color: var(--card);
  font: inherit; font-weight: 600; cursor: pointer; }
svg text { fill: var(--soft); font-size: 11px; }
svg line { stroke: var(--line); }
svg polyline { fill: none; stroke: var(--accent); stroke-width: 2; stroke-linejoin: round; }
svg circle { fill: var(--warn); }
svg rect { shape-rendering: crispEdges; }
svg .dense { fill: var(--line); }
dl { display: grid; grid-template-columns: fit-content(50%) 1fr; gap: 1px 14px; margin: 0 0 16px; font-size: 13px; }
dt { color: var(--soft); white-space: pre-wrap; }
dd { margin: 0; }
pre { margin: 0 0 16px; font: 12.5px/1.6 ui-monospace, monospace; white-space: pre-wrap; }
"""

PLAYER = """
const frames = JSON.parse(document.getElementById("frames").textContent);
const player = document.querySelector(".player");
const [button, slider, label] = player.children;
const images = document.querySelectorAll(".results img");
let timer = null;
function show() {
  const frame = frames[slider.value];
  images.forEach((image, index) => { image.src = frame.pictures[index]; });
  label.textContent = frame.label;
}
function advance() {
  slider.value = (Number(slider.value) + 1) % frames.length;
  show();
}
function play(on) {
  clearInterval(timer);
  timer = on ? setInterval(advance, Number(player.dataset.interval)) : null;
  button.textContent = on ? "Pause" : "Play";
}
slider.oninput = () => { play(false); show(); };
button.onclick = () => play(timer === null);
"""
