"""Input models, apart from the rest so that only the workloads that use them import pydantic."""

from datetime import date
from typing import Literal

from pydantic import BaseModel, Field


class Position(BaseModel):
    latitude: float = Field(ge=-90, le=90)
    longitude: float = Field(ge=-180, le=180)


class Address(BaseModel):
    street: str
    city: str
    position: Position | None = None


class Supplier(BaseModel):
    name: str = Field(description="As registered.")
    address: Address


class Product(BaseModel):
    sku: str = Field(pattern=r"^[A-Z]-\d+$")
    tags: list[str] = []
    supplier: Supplier


class Line(BaseModel):
    quantity: int = Field(gt=0)
    product: Product


class Order(BaseModel):
    due: date
    speed: Literal["standard", "express"]
    lines: list[Line]
