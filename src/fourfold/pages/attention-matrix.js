// The matrix: a row for each token that reads, and a column for each that is read. It zooms, and pans by dragging.

const LABELLED = 11; // the smallest cell, in pixels, that has room for its token
const FEWEST_SHOWN = 12;

function hatching() {
  const tile = element("canvas", { width: 6, height: 6 }), pen = tile.getContext("2d");
  pen.fillStyle = rgb(palette.muted, 0.4);
  for (let i = 0; i < 6; i++) pen.fillRect(5 - i, i, 1, 1);
  return tile;
}

class Matrix {
  constructor(canvas, { onPoint, onPick }) {
    Object.assign(this, { canvas, left: 0, top: 0, span: Infinity });
    let pressed = null;
    canvas.addEventListener("pointerdown", (event) => {
      pressed = { x: event.clientX, y: event.clientY, left: this.left, top: this.top };
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (!pressed) return onPoint(this.cellAt(event));
      const [across, down] = [event.clientX - pressed.x, event.clientY - pressed.y];
      pressed.moved ||= Math.hypot(across, down) > 4;
      if (pressed.moved) this.move(pressed.left - across / this.cell, pressed.top - down / this.cell, this.span);
    });
    canvas.addEventListener("pointerup", (event) => {
      const cell = pressed && !pressed.moved && this.cellAt(event);
      pressed = null;
      if (cell) onPick(cell.query);
    });
    canvas.addEventListener("pointercancel", () => (pressed = null));
    canvas.addEventListener("pointerleave", () => onPoint(null));
    canvas.addEventListener("dblclick", (event) => this.zoom(4, this.cellAt(event)));
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(event.deltaY < 0 ? 1.25 : 0.8, this.cellAt(event));
    }, { passive: false });
  }

  show(weights, query, { head, masks, full }) {
    const follows = query !== this.query && (query < this.top || query >= this.top + this.rows);
    const resized = this.weights && (weights.queries !== this.weights.queries || weights.keys !== this.weights.keys);
    Object.assign(this, { weights, query, head, masks, full });
    const shift = follows ? query - this.top - this.rows / 2 : 0;
    this.move(this.left + shift * (weights.queries === weights.keys), this.top + shift, resized ? Infinity : this.span);
  }

  /** About a cell, or else about the chosen token. */
  zoom(factor, about) {
    if (!this.weights) return;
    const { queries, keys } = this.weights.layer, span = Math.max(FEWEST_SHOWN, Math.round(Math.max(this.rows, this.columns) / factor));
    const { query, token } = about ?? { query: this.query, token: ((this.query + 0.5) * keys) / queries };
    const [across, down] = about ? [(token - this.left) / this.columns, (query - this.top) / this.rows] : [0.5, 0.5];
    this.move(token - across * span, query - down * span, span);
  }

  move(left, top, span) {
    const { queries, keys } = this.weights.layer, within = (at, most) => Math.max(0, Math.min(Math.round(at) || 0, most));
    Object.assign(this, { span, rows: Math.min(span, queries), columns: Math.min(span, keys) });
    Object.assign(this, { left: within(left, keys - this.columns), top: within(top, queries - this.rows) });
    this.draw();
  }

  cellAt(event) {
    const [column, row] = [(event.offsetX - this.x) / this.cell, (event.offsetY - this.y) / this.cellHeight].map(Math.floor);
    return column >= 0 && column < this.columns && row >= 0 && row < this.rows ? { query: this.top + row, token: this.left + column } : null;
  }

  draw() {
    const { canvas, weights, rows, columns } = this, pen = canvas.getContext("2d"), scale = devicePixelRatio || 1;
    const room = Math.max(240, canvas.clientWidth), font = `12px ${getComputedStyle(canvas).fontFamily}`;
    const fitted = (margin, count) => Math.min(48, (Math.min(room, 720) - margin - 20) / count);
    const named = { rows: fitted(80, rows) >= LABELLED, columns: fitted(80, columns) >= LABELLED };
    this.x = named.rows || named.columns ? 80 : 48;
    this.y = named.columns ? 64 : 22;
    this.cell = fitted(this.x, named.rows && named.columns ? Math.max(rows, columns) : columns);
    this.cellHeight = named.rows && named.columns ? this.cell : fitted(this.x, rows);
    const [width, height] = [this.cell * columns, this.cellHeight * rows];
    Object.assign(canvas, { width: Math.round(room * scale), height: Math.round((this.y + height + 4) * scale) });
    pen.scale(scale, scale);
    pen.fillStyle = pen.createPattern(hatching(), "repeat");
    pen.fillRect(this.x, this.y, width, height);
    pen.imageSmoothingEnabled = false;
    pen.drawImage(this.picture(Math.min(columns, Math.floor(width)), Math.min(rows, Math.floor(height))), this.x, this.y, width, height);
    pen.fillStyle = rgb(palette.card);
    if (this.cell >= LABELLED) for (let i = 1; i < columns; i++) pen.fillRect(Math.round(this.x + i * this.cell) - 0.5, this.y, 1, height);
    if (this.cellHeight >= LABELLED) for (let i = 1; i < rows; i++) pen.fillRect(this.x, Math.round(this.y + i * this.cellHeight) - 0.5, width, 1);
    pen.strokeStyle = rgb(palette.line);
    pen.strokeRect(this.x - 0.5, this.y - 0.5, width + 1, height + 1);
    Object.assign(pen, { font, textBaseline: "middle" });
    this.drawLabels(pen, named);
    const down = (query) => this.y + Math.max(0, Math.min(rows, query - this.top)) * this.cellHeight;
    if (weights.layer.replayed !== null) {
      pen.fillStyle = rgb(palette.replayed);
      const [first, last] = [down(weights.layer.replayed), down(DATA.prompt)];
      if (last > first) pen.fillRect(this.x + width + 4, first, 4, Math.max(2, last - first));
    }
    if (this.query >= this.top && this.query < this.top + rows) {
      Object.assign(pen, { strokeStyle: rgb(palette.ink), lineWidth: named.rows ? 1.5 : 0.75 });
      const gap = named.rows ? 0 : 1.5;
      pen.strokeRect(this.x, down(this.query) - gap, width, this.cellHeight + 2 * gap);
    }
  }

  /** Where a pixel holds several cells, it has the mean of its rows' sums. */
  picture(width, height) {
    const { weights, rows, columns, left, top } = this, { sources } = weights.layer, count = sources.length;
    const key = [weights.layer.group, weights.layer.number, this.head, this.masks, this.full, left, top, rows, columns, width, height, palette.card].join();
    if (key === this.drawn?.key) return this.drawn.canvas;
    const image = new ImageData(width, height), sums = new Float32Array(width * count), cell = new Float32Array(count);
    for (let y = 0; y < height; y++) {
      const [first, stop] = [y, y + 1].map((edge) => top + Math.floor((edge * rows) / height));
      sums.fill(0);
      for (let query = first; query < stop && !this.masks; query++) {
        weights.each(this.head, query, (index, token, weight) => {
          const x = Math.floor(((token - left) * width) / columns);
          if (x >= 0 && x < width) sums[x * count + index] += weight / (stop - first);
        });
      }
      for (let x = 0; x < width; x++) {
        const token = left + Math.ceil((x * columns) / width);
        let seen = false;
        for (let index = 0; index < count; index++) {
          const sees = weights.sees(this.head, index, stop - 1, token);
          seen ||= sees;
          cell[index] = this.masks ? 0.5 * sees : sums[x * count + index];
        }
        if (this.masks && cell[0]) cell.fill(0, 1); // the window lies over the global cache
        if (seen) paint(image.data, y * width + x, sources, cell, this.masks ? 1 : this.full);
      }
    }
    const canvas = element("canvas", { width, height });
    canvas.getContext("2d").putImageData(image, 0, 0);
    this.drawn = { key, canvas };
    return canvas;
  }

  drawLabels(pen, named) {
    const shortened = (text) => {
      const letters = [...label(text)].slice(0, 40), whole = letters.length;
      while (letters.length > 1 && pen.measureText(letters.join("")).width > 66) letters.pop();
      return letters.join("") + (letters.length < whole ? "…" : "");
    };
    const marked = (first, count, every) => {
      const gap = every ? 1 : [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000].find((step) => count / step <= 8);
      return Array.from({ length: count }, (_, i) => first + i).filter((position) => position % gap === 0);
    };
    // An alignment is between the source and the token that a row goes on to write.
    const aligns = this.weights.layer.group === "cross" && DATA.written.length;
    const rowName = (query) => shortened(aligns ? `→ ${label(DATA.written[query])}` : this.weights.queries[query]);
    pen.textAlign = "right";
    for (const query of marked(this.top, this.rows, named.rows)) {
      pen.fillStyle = rgb(query === this.query ? palette.ink : palette.muted);
      pen.fillText(named.rows ? rowName(query) : query, this.x - 7, this.y + (query - this.top + 0.5) * this.cellHeight);
    }
    Object.assign(pen, { fillStyle: rgb(palette.muted), textAlign: named.columns ? "left" : "center" });
    for (const token of marked(this.left, this.columns, named.columns)) {
      pen.save();
      pen.translate(this.x + (token - this.left + 0.5) * this.cell, this.y - (named.columns ? 7 : 11));
      if (named.columns) pen.rotate(-0.9);
      pen.fillText(named.columns ? shortened(this.weights.keys[token]) : token, 0, 0);
      pen.restore();
    }
  }
}
