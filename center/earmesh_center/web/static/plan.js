// The floor plan. It is drawn in pixels, so that text keeps its size on a phone.

import { byId, coloured, labelOf, svg, toneOf } from "./dom.js";

const MARGIN_PX = 40;
const REGION_95 = 2.45; // standard deviations that hold 95% of a 2-D Gaussian
const GRID_STEPS_M = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50];
export const TRAIL_S = 8;

export class Plan {
  constructor(site) {
    this.site = site;
    const [width, depth] = site.room?.size ?? [];
    this.walls = site.room && { x: [0, width], y: [0, depth] };
    const mics = site.nodes.flatMap((node) => node.mics);
    const [xs, ys] = ["x", "y"].map((axis, index) => {
      const all = [...site.area[axis], ...(this.walls?.[axis] ?? []), ...mics.map((m) => m[index])];
      return [Math.min(...all), Math.max(...all)];
    });
    const [wide, deep] = [xs[1] - xs[0], ys[1] - ys[0]];
    const frame = byId("plan");
    frame.style.setProperty("--shape", wide / deep);
    const { clientWidth: w, clientHeight: h } = frame;
    this.scale = Math.max(1, Math.min((w - 2 * MARGIN_PX) / wide, (h - 2 * MARGIN_PX) / deep));
    this.x = (metres) => w / 2 + (metres - xs[0] - wide / 2) * this.scale;
    this.y = (metres) => h / 2 - (metres - ys[0] - deep / 2) * this.scale;
    this.middle = w / 2;
    this.drawRoom(xs, ys);
  }

  box({ x, y }) {
    const [width, height] = [(x[1] - x[0]) * this.scale, (y[1] - y[0]) * this.scale];
    return { x: this.x(x[0]), y: this.y(y[1]), width, height };
  }

  drawRoom(xs, ys) {
    const step = GRID_STEPS_M.find((metres) => metres * this.scale >= 45) ?? 100;
    const ticks = ([low, high]) => {
      const first = Math.ceil(low / step);
      const length = Math.floor(high / step) - first + 1;
      return Array.from({ length }, (_, index) => +((first + index) * step).toFixed(1));
    };
    const [left, right, bottom, top] = [...xs.map(this.x), ...ys.map(this.y)];
    const tick = (x, y, anchor, text) =>
      svg("text", { class: "tick", x, y, "text-anchor": anchor }, text);
    byId("room").replaceChildren(
      ...ticks(xs).flatMap((metres, index, all) => [
        svg("path", { class: "grid", d: `M${this.x(metres)} ${top}V${bottom}` }),
        tick(this.x(metres), bottom + 20, "middle", metres + (index + 1 < all.length ? "" : " m")),
      ]),
      ...ticks(ys).flatMap((metres) => [
        svg("path", { class: "grid", d: `M${left} ${this.y(metres)}H${right}` }),
        tick(left - 10, this.y(metres) + 4, "end", `${metres}`),
      ]),
      ...this.site.area.exclude.map((box) => svg("rect", { class: "fence", ...this.box(box) })),
      svg("rect", { class: "area", ...this.box(this.site.area) }),
      this.walls ? svg("rect", { class: "wall", ...this.box(this.walls) }) : "",
    );
    const { x, y, width, height } = this.box(this.site.area);
    const place = { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` };
    Object.assign(byId("heat").style, place);
  }

  drawNodes(statuses) {
    byId("arrays").replaceChildren(
      ...this.site.nodes.map((node, index) => {
        const mics = node.mics.map(([x, y]) => [this.x(x), this.y(y)]);
        const [cx, cy] = [0, 1].map((k) => mics.reduce((sum, m) => sum + m[k], 0) / mics.length);
        const reach = Math.max(...mics.map(([x, y]) => Math.hypot(x - cx, y - cy)));
        const r = reach > 24 ? 7 : Math.max(9, reach + 6);
        return svg(
          "g",
          { class: `array ${toneOf(statuses[index].state)}` },
          ...mics.map(([x, y]) => svg("path", { class: "spoke", d: `M${cx} ${cy}L${x} ${y}` })),
          svg("circle", { class: "body", cx, cy, r }),
          ...mics.map(([x, y]) => svg("circle", { class: "mic", cx: x, cy: y, r: 2.2 })),
          this.label(cx, cy + 4, r + 6, node.name),
        );
      }),
    );
  }

  /** Text beside a point, on the side that has more room. */
  label(x, y, gap, text) {
    const [side, anchor] = x > this.middle + 1 ? [-1, "end"] : [1, "start"];
    return svg("text", { x: x + side * gap, y, "text-anchor": anchor }, text);
  }

  /** The sources of the last location, and their trails through the earlier ones. */
  drawSources(history) {
    const last = history.at(-1);
    const before = new Map();
    const strokes = history.flatMap(({ time, sources }) =>
      sources.map((source) => {
        const point = `${this.x(source.x)} ${this.y(source.y)}`;
        const d = `M${before.get(source.id) ?? point}L${point}`;
        before.set(source.id, point);
        const opacity = 0.8 * (1 - (last.time - time) / TRAIL_S);
        return coloured(svg("path", { class: "trail", d, opacity }), source.id);
      }),
    );
    byId("trails").replaceChildren(...strokes);
    byId("dots").replaceChildren(
      ...(last?.sources ?? []).map((source) => {
        const [cx, cy] = [this.x(source.x), this.y(source.y)];
        const dot = svg(
          "g",
          { class: source.ambiguous ? "dot ambiguous" : "dot" },
          svg("circle", { class: "region", cx, cy, r: REGION_95 * source.sigma * this.scale }),
          svg("circle", { class: "core", cx, cy, r: 6 }),
          this.label(cx, cy - 10, 10, labelOf(source)),
        );
        return coloured(dot, source.id);
      }),
    );
    if (!last?.sources.length) byId("heat").classList.remove("shown");
  }

  drawTruth(points) {
    const arms = "m-14 0h7m14 0h7m-14 -14v7m0 14v7";
    byId("truth").replaceChildren(
      ...points.map(([x, y]) => svg("path", { class: "cross", d: `M${this.x(x)} ${this.y(y)}${arms}` })),
    );
    if (points.length) byId("truth-key").hidden = false;
  }

  drawHeat({ width, height, pixels }) {
    const image = new ImageData(width, height);
    [...atob(pixels)].forEach((byte, index) => {
      const heat = byte.charCodeAt(0) / 255;
      const colour = [50 + 110 * heat ** 3, 80 + 160 * heat ** 1.5, 220 + 35 * heat, 235 * heat ** 1.5];
      image.data.set(colour, 4 * index);
    });
    const canvas = Object.assign(byId("heat"), { width, height });
    canvas.getContext("2d").putImageData(image, 0, 0);
    canvas.classList.add("shown");
  }
}
