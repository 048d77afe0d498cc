for (const results of document.querySelectorAll(".viewer")) {
  const wipe = results.querySelector(".wipe input");
  wipe.oninput = () => wipe.parentElement.style.setProperty("--at", `${wipe.value}%`);

  const frames = JSON.parse(results.querySelector("script").textContent);
  const player = results.querySelector(".player");
  const show = (frame) => {
    for (const image of results.querySelectorAll("img")) image.src = frame.pictures[image.dataset.view];
  };
  show(frames[player ? player.children[1].value : 0]);
  if (!player) continue;

  const [button, slider, label] = player.children;
  let timer = null;
  const seek = (index) => {
    slider.value = index % frames.length;
    show(frames[slider.value]);
    label.textContent = frames[slider.value].label;
  };
  const play = (on) => {
    clearInterval(timer);
    timer = on ? setInterval(() => seek(Number(slider.value) + 1), Number(player.dataset.interval)) : null;
    button.textContent = on ? "Pause" : "Play";
  };
  slider.oninput = () => { play(false); seek(slider.value); };
  button.onclick = () => play(timer === null);
}
